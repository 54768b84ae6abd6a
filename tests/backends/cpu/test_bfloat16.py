"""Products in bfloat16. A processor without the instructions runs plain ones in their place."""

import copy

import numpy as np
import pytest

import netrun
from netrun.backends.bfloat16 import narrow, widen
from netrun.backends.cpu import CpuBackend, offset_tables
from netrun.backends.cpu.jit import machine
from netrun.backends.cpu.matmul import bfloat16, sparse
from tests.backends.cases import random_convolution
from tests.backends.cpu.test_bounds import Fenced
from tests.backends.cpu.test_sparse import rectified_product
from tests.helpers import assert_close, build, conv, dense, exact, project, source


def rounded(array):
    return widen(narrow(np.float32(array)))


def run_rounded(net):
    """With operands that bfloat16 holds exactly, so that only the sums are rounded."""
    random = np.random.default_rng(0)
    for blob in net.blobs[net.inputs[0]], *net.params["y"]:
        blob.data[...] = rounded(random.standard_normal(blob.shape))
    y = net.forward()["y"].copy()
    if net.phase == netrun.TEST:
        return {"y": y}
    [dx] = net.backward(y=rounded(random.standard_normal(y.shape))).values()
    return {"y": y, "dx": dx, "dw": net.params["y"][0].diff}


def compare(text, seed):
    for phase, head in (netrun.TRAIN, "force_backward: true\n"), (netrun.TEST, ""):
        nets = (build(head + text, phase, backend=backend) for backend in (Fenced(seed, "bfloat16"), exact()))
        assert_close(*map(run_rounded, nets))


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(seed, monkeypatch):
    monkeypatch.setattr(bfloat16, "LEAST_DEPTH", 1)
    monkeypatch.setattr(bfloat16, "LEAST_COLUMNS", 1)
    if seed % 3 == 0:
        monkeypatch.setattr(offset_tables, "MOST_STORED", 0)
    compare(random_convolution(seed), seed)


@pytest.mark.parametrize(
    "text",
    [
        source("x", 3, 301, 17, 13) + conv("x", "y", 277, "kernel_size: 1"),  # packed before the product
        source("x", 1, 2101, 2, 2) + conv("x", "y", 33, "kernel_size: 1"),  # a split depth
        source("x", 9, 3, 45, 41) + conv("x", "y", 40, "kernel_size: 7 stride: 2 pad: 3"),
        source("x", 1, 1291) + dense("x", "y", 131),
        source("x", 67, 1291) + dense("x", "y", 131),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_several_blocks_of_odd_sizes(text, seed):
    compare(text, seed)


@pytest.mark.parametrize("seed", range(6))
def test_skipping_pairs_of_zeros(seed, monkeypatch):
    monkeypatch.setattr(sparse, "LEAST_WORK", 0)
    compare(rectified_product(seed), seed)


@pytest.mark.parametrize("phase", [netrun.TRAIN, netrun.TEST])
def test_both_operands_are_rounded_to_the_nearest_and_nans_stay(phase):
    text = source("x", 5, 64) + dense("x", "y", 64)
    net = copy.deepcopy(build(text, phase, backend=CpuBackend(1, "bfloat16")))
    x, gains = np.random.default_rng(0).standard_normal((5, 64), "f"), np.linspace(1, 2, 64, dtype="f")
    x[0, :2], x[4, 5] = (1 + 2**-8, 1 + 3 * 2**-8), np.nan  # halfway between two
    net.params["y"][0].data[...], net.params["y"][1].data[...] = np.diag(gains), 0
    y = net.forward(x=x)["y"]
    np.testing.assert_array_equal(y[:4], rounded(x[:4]) * rounded(gains))
    assert np.isnan(y[4]).all()


def test_training_follows_float32():
    losses = []
    for precision in "float32", "bfloat16":
        solver = netrun.Solver(project(), backend=CpuBackend(2, precision))
        solver.step(5)
        losses.append(float(solver.net.blobs["loss"].data))
    assert losses[1] == pytest.approx(losses[0], 0.02)


@pytest.mark.parametrize(("asked", "has", "got"), [("bfloat16", 1, 1), ("bfloat16", 0, 0), ("tf32", 1, 0)])
def test_a_precision_that_the_processor_lacks_gets_a_warning(asked, has, got, monkeypatch, caplog):
    monkeypatch.setattr(machine, "HAS_BFLOAT16", has)
    netrun.set_precision(asked)
    assert netrun.backends.default_backend().precision == (asked if got else "float32")
    assert (f"The CPU computes in float32; {asked} needs a GPU" in caplog.text) != got
