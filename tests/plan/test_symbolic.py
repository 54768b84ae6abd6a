"""A recording gives the function's own result, or none."""

import functools
import math

import numpy as np
import pytest

from netrun.plan.graph import Value
from netrun.plan.symbolic import Shortcuts, apart, by_example, later, room, step


@functools.cache
def cached(n):
    return n * n


def branches(a, b):
    return divmod(a * 7, b), min(a, 2 * b), -(-a // 4) if a % 3 else math.ceil(b / 2), Value((a, b + 1)).size


FUNCTIONS = {
    "branches": branches,
    "range": lambda a, b: (sum(range(a % 4)) + b,),
    "NumPy": lambda a, b: (int(np.arange(a % 3).sum() + np.array([b % 2], int)[0]) + a,),
    "cache": lambda a, b: (cached(a % 3) + b,),
    "step": lambda a, b: (step(np.arange)(a).shape[0] + b, step(lambda n: None if n > 9 else n)(b) is None),
    "apart": lambda a, b: (apart(branches)(a, b), apart(branches)(b, a), apart(branches)(a, a)),
    "containers": lambda a, b: {"list": [a, {b}], "slice": slice(a, None)},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_shortcuts_give_the_functions_results(name):
    shortcuts, function = Shortcuts(patience=1), FUNCTIONS[name]
    for a, b in np.random.default_rng(0).integers(1, 30, (300, 2)).tolist():
        assert shortcuts.call(function, a, b) == function(a, b)
    assert shortcuts.hits > 200


@pytest.mark.parametrize("function", [lambda n: [*range(n)], lambda n: [np.array([n])], lambda n: [np.sqrt(n)]])
def test_what_cannot_be_recorded_is_seldom_tried(function):
    shortcuts = Shortcuts(patience=1)
    for n in range(200):
        assert shortcuts.call(function, n) == function(n)
    assert shortcuts.recorded <= 8 and not shortcuts.hits


def test_the_marks_that_follow_the_example():
    shortcuts = Shortcuts(patience=1)
    shortcuts.record(lambda n: (by_example(str)(n), room(n), later([n + 1])), 10)
    choice, size, rest = shortcuts.find(20)
    assert (choice, size, rest()) == ("10", 20, [21])
    assert shortcuts.find(21) is None
