"""Products that skip the zeros of their left operand."""

import math

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import CpuBackend, offset_tables
from netrun.backends.cpu.jit.machine import LANES, LOADS_KEEP_UP
from netrun.backends.cpu.matmul import sparse
from tests.backends.cpu.test_bounds import compare
from tests.helpers import build, conv, dense, in_place, layer, run, source

pytestmark = pytest.mark.skipif(not LOADS_KEEP_UP, reason="this processor multiplies the zeros")


def rectified_product(seed):
    random = np.random.default_rng(seed)
    groups = int(random.choice([1, 1, 2]))
    inputs, outputs = groups * int(random.integers(32, 150)), groups * int(random.integers(6 * LANES, 26 * LANES))
    shape = int(random.integers(1, 4)), inputs, *random.integers(3, 19 if seed % 4 == 1 else 9, 2).tolist()
    options = random.choice(["kernel_size: 1", "kernel_size: 3 stride: 2 pad: 1", "kernel_size: 2 dilation: 2"])
    product = conv("x", "y", outputs, f"{options} group: {groups}") if seed % 4 else dense("x", "y", outputs)
    return source("in", *shape) + layer("ReLU", "in", "x") + product + in_place("ReLU", "y")


@pytest.mark.parametrize("seed", range(10))
def test_skipping_zeros_changes_no_bit(seed, monkeypatch):
    for phase, head in (netrun.TRAIN, "force_backward: true\n"), (netrun.TEST, ""):
        results = []
        for least in 0, math.inf:
            monkeypatch.setattr(sparse, "LEAST_WORK", least)
            results.append(run(build(head + rectified_product(seed), phase, backend=CpuBackend(1 + seed % 3))))
        np.testing.assert_equal(*results)


@pytest.mark.parametrize("seed", range(10, 16))
def test_it_is_right_and_keeps_within_its_arrays(seed, monkeypatch):
    monkeypatch.setattr(sparse, "LEAST_WORK", 0)
    if seed % 2:
        monkeypatch.setattr(offset_tables, "MOST_STORED", 0)
    compare(rectified_product(seed), seed)


def test_zeros_are_skipped_and_nans_are_not():
    net = build(source("x", 1, 128, 8, 8) + conv("x", "y", 128, "kernel_size: 1"), netrun.TEST, backend=CpuBackend(1))
    net.params["y"][0].data[:, 5] = np.inf
    net.blobs["x"].data[0, 70, 2, 3] = np.nan
    assert np.argwhere(np.isnan(net.forward()["y"][0]).any(0)).tolist() == [[2, 3]]
