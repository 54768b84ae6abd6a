"""Reads floats that stand for a class or an index, as `ops.Labelled` defines them."""

import numpy as np

from netrun.backends.cpu.jit.compiler import inline
from netrun.backends.cpu.jit.simd import get, put
from netrun.plan.ops.objectives.scores import LABEL_SLACK

_SLACK = np.float32(LABEL_SLACK)


@inline
def label_at(address: int) -> float:
    """The float there, or the whole number that it nearly is."""
    label = get(address)
    return np.rint(label) if abs(label - np.rint(label)) <= _SLACK else label


@inline
def index_at(address: int, count: int) -> int:
    """The label there if it is a whole number below `count`, and else -1."""
    index = label_at(address)
    return int(index) if 0 <= index < count and index == int(index) else -1


@inline
def check_indices(indices: int, length: int, count: int, fault: int) -> None:
    """Write the fault of the first of these that is no index below `count`."""
    wrong = 0
    while wrong < length and index_at(indices + wrong, count) >= 0:
        wrong += 1
    put(fault, wrong + 1 if wrong < length else 0)
    put(fault + 1, label_at(indices + wrong) if wrong < length else 0)
