"""A BatchNorm that is folded into the 1 x 1 convolution before it gives the numbers of one that is not."""

import numpy as np
import pytest

from netrun.backends import Backend
from netrun.plan import bottlenecks
from netrun.plan.ops.covariance import NormalizedConvolution
from tests.backends.cuda.on_gpu import Watched, relative_errors
from tests.helpers import assert_close, build, conv, exact, in_place, layer, norm, run, source


def block(bias=False, scale=True, ending="sum", side=9):
    text = "force_backward: true\n" + source("x", 4, 48, side, side) + conv("x", "a", 16, "kernel_size: 1")
    text += in_place("Sigmoid", "a") + conv("a", "b", 48, f"kernel_size: 1 bias_term: {bias}")
    text += norm("b") if scale else in_place("BatchNorm", "b")
    if ending == "twice":  # the narrow image has a second reader
        return text + layer("Concat", "a b", "y")
    return text + (layer("Eltwise", "x b", "y") if ending == "sum" else layer("TanH", "b", "y"))


CASES = [block(), block(bias=True, ending="tanh"), block(scale=False, ending="twice")]


class Folding(Backend):
    def rewritten(self, forward, pinned, cuts):
        return bottlenecks.fold_norms(forward, pinned, lambda node: True)


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(bottlenecks, "LEAST_VALUES", 0)


def folds(net):
    return sum(isinstance(node.op, NormalizedConvolution) for node in net.executor.programs()[0].plan.forward)


@pytest.mark.parametrize("text", CASES, ids=range(3))
def test_the_folding_is_exact(text):
    net = build(text, backend=Folding(np.float64), keep=())
    assert_close(run(net), run(build(text, backend=exact())), tolerance=1e-10, floor=1e-10)
    assert folds(net) == 1


def test_a_blob_whose_gradient_python_can_read_is_not_folded_away():
    assert folds(build(block(), backend=Folding())) == 0


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("text", CASES, ids=range(3))
def test_in_bfloat16_it_is_as_accurate_as_the_plain_way(text, monkeypatch):
    want, backend = run(build(text, backend=exact())), Watched("bfloat16")
    net = build(text, backend=backend, keep=())
    folded = relative_errors(run(net), want)
    assert (folds(net), backend.untuned) == (1, set())
    monkeypatch.setattr(bottlenecks, "LEAST_VALUES", 2**40)
    plain = relative_errors(run(build(text, backend=Watched("bfloat16"), keep=())), want)
    assert {name: error for name, error in folded.items() if error > 1.5 * plain[name] + 0.004} == {}


@pytest.mark.usefixtures("gpu")
def test_the_gradient_keeps_a_correction_that_is_below_its_rounding():
    """Through a BatchNorm, each input channel's gradient sums to zero. With many pixels, that takes tiny shifts."""
    text = "force_backward: true\n" + source("x", 2, 16, 256, 256) + conv("x", "b", 48, "kernel_size: 1")
    net = build(text + in_place("BatchNorm", "b") + layer("Power", "b", "y"), backend=Watched("bfloat16"), keep=())
    gradient = run(net)["x.diff"].astype(float)
    assert folds(net) == 1
    uncorrected = np.sqrt((gradient**2).sum((0, 2, 3)))
    assert np.abs(gradient.sum((0, 2, 3)) / uncorrected).max() < 0.02
