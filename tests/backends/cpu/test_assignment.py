"""Large arrays pass between Python and the backend on all threads, as NumPy would assign them."""

import itertools

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import CpuBackend
from netrun.backends.cpu.kernels import movement
from tests.helpers import build, conv, source


def layouts(values):
    last = np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
    return values.copy(), last, np.asfortranarray(values), np.repeat(values, 2, 1)[:, ::2], values.astype(">f4")


@pytest.mark.parametrize("shape", [(2, 3, 17, 9), (1, 19, 33, 5), (3, 40, 7), (2, 21, 1, 1), (1, 1, 9, 9), (5, 6)])
def test_every_pair_of_layouts(shape, monkeypatch):
    monkeypatch.setattr(movement, "WORTH_A_JOB", 1)
    monkeypatch.setattr(movement, "WORTH_SHARING", 1)
    backend, values = CpuBackend(3), np.random.default_rng(0).standard_normal(shape, "f")
    values.flat[:3] = np.nan, 1e-42, -0.0
    for target, given in itertools.product(range(4), layouts(values)):
        array = layouts(np.zeros_like(values))[target]
        backend.write(array, given)
        assert array.tobytes() == values.tobytes()


def test_arrays_that_overlap():
    memory = np.arange(movement.WORTH_SHARING + 5, dtype="f")
    CpuBackend(2).write(memory[5:].reshape(1, 4, -1), memory[:-5].reshape(1, 4, -1))
    assert np.array_equal(memory[5:], np.arange(movement.WORTH_SHARING))


def test_a_large_result_is_right_whether_it_is_held_edited_or_dropped():
    net = build(source("x", 1, 1, 70, 70) + conv("x", "y", 19, "kernel_size: 1"), netrun.TEST)
    weights, bias = (blob.data.reshape(1, -1, 1, 1).copy() for blob in net.params["y"])
    for seed in range(6):
        x = np.random.default_rng(seed).standard_normal((1, 1, 70, 70), "f")
        y = net.forward(x=x)["y"]
        np.testing.assert_allclose(y, x * weights + bias, atol=1e-6)
        y[...] = 7
        if seed % 3:
            del y
