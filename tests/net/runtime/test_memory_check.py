"""Nets that are very deep, or too large."""

import sys
import tracemalloc

import numpy as np
import pytest

import netrun
from netrun.backends import Backend, host_memory
from netrun.errors import DefinitionError, DeviceError, FileError
from netrun.formats.weights import caffemodel
from netrun.workflows.summary import summarise
from tests.helpers import build, conv, data, database, dense, in_place, layer, source

LOSS = layer("SoftmaxWithLoss", "scores label", "loss")


def calls(function):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_the_work_of_loading_grows_as_the_depth_does():
    def load(blocks):
        text = source("b0", 2, 3) + source("label", 2)
        for n in range(blocks):
            text += dense(f"b{n}", f"d{n}", 3) + in_place("ReLU", f"d{n}") + layer("Eltwise", f"b{n} d{n}", f"b{n + 1}")
        net = build(text + dense(f"b{blocks}", "scores", 3) + LOSS, backend=Backend(), keep=())
        net.forward()
        net.backward()
        net.save("weights")
        summarise("net.prototxt", "weights")

    load(1)
    assert calls(lambda: load(160)) < 8 * calls(lambda: load(20))


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (data("db", 10**6) + conv("data", "c", 20) + dense("c", "scores", 2), DeviceError, "lower batch_size"),
        (data("db", 10**8) + dense("data", "scores", 2), DefinitionError, "layer 'data': a blob of .* past the limit"),
        (data("db", 1) + dense("data", "scores", 2 * 10**6), DeviceError, "2000000 x 64, in layer 'scores'"),
        (source("x", 10**8, 3) + source("label", 10**8) + dense("x", "scores", 2), DeviceError, "this machine has 1.0"),
    ],
)
def test_a_net_that_cannot_fit_is_refused_before_it_takes_memory(text, error, words, monkeypatch):
    database("db", np.zeros((1, 1, 8, 8)), [0])
    monkeypatch.setattr(host_memory, "host_memory", lambda: 2**30)
    tracemalloc.start()
    try:
        with pytest.raises(error, match=words):
            build(text + LOSS, keep=(), backend=Backend())
        assert tracemalloc.get_traced_memory()[1] < 2**25  # reading the prototxt reserves half of this
    finally:
        tracemalloc.stop()


def test_an_input_may_be_made_smaller_before_the_first_pass(monkeypatch):
    monkeypatch.setattr(host_memory, "host_memory", lambda: 2**30)
    net = build(source("x", 10**8, 3) + dense("x", "y", 2), netrun.TRAIN, backend=Backend())
    net.blobs["x"].reshape(1, 3)
    assert net.forward()["y"].shape == (1, 2)


def test_a_solverstate_can_be_too_large_where_the_weights_are_not(monkeypatch):
    net = build(source("x", 1, 100) + dense("x", "y", 100), backend=Backend())
    monkeypatch.setattr(caffemodel, "SIZE_LIMIT", 60_000)
    net.check_saveable(diffs=False, histories=1)
    with pytest.raises(FileError, match="a solverstate holds at most 2"):
        net.check_saveable(diffs=False, histories=2)
    with pytest.raises(FileError, match="a caffemodel holds at most 2"):
        net.check_saveable(diffs=True)
