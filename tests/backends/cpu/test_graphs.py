"""Random graphs of ops on the CPU backend, against the reference backend, and that against finite differences.

NETRUN_TEST_SEEDS=2000 runs that many graphs.
"""

import os

import numpy as np
import pytest

import netrun
from netrun.layer_types import LayerType
from netrun.plan import ops
from tests.backends.op_graphs import RandomOps, random_graph
from tests.helpers import Poisoned, assert_close, build, exact, layer, run, source, weights, write

SEEDS = range(int(os.environ.get("NETRUN_TEST_SEEDS", "20")))


class PositiveScale(LayerType, abstract=True):
    def emit(self, net, x):
        scale = net.apply(ops.ReLU(0.0), net.parameter(x.shape[1:]))
        return net.apply(ops.BroadcastScale((*x.shape, 1)), x, scale, None)


@pytest.fixture(autouse=True)
def layer_types(monkeypatch):
    for kind in RandomOps, PositiveScale:
        monkeypatch.setitem(LayerType.types, kind.__name__, kind)


def some_kept(seed, blobs):
    return [None, (), blobs[1::2]][seed % 3]


def fill_inputs(net, seed):
    random = np.random.default_rng(seed)
    for name in net.inputs:
        net.blobs[name].data[...] = random.standard_normal(net.blobs[name].shape, "f")


def gradients(net):
    return {(name, i): blob.diff for name, blobs in net.params.items() for i, blob in enumerate(blobs)}


def assert_alike(got, want):
    """A gradient that cancels to nothing is rounded as the largest are."""
    assert_close(got, want, floor=1e-6 * max(1, *(abs(array).max() for array in want.values())))


@pytest.mark.parametrize("seed", SEEDS)
def test_passes_that_accumulate(seed):
    text, blobs = random_graph(seed)
    for phase, keep in (netrun.TRAIN, some_kept(seed, blobs)), (netrun.TEST, None):
        net = build(text, phase, backend=Poisoned(1 + seed % 4), keep=keep)
        reference = build(text, phase, backend=exact())
        for inputs in range(2):
            assert_alike(run(net, inputs), run(reference, inputs))


@pytest.mark.parametrize("seed", SEEDS)
def test_passes_in_two_parts(seed):
    text, _ = random_graph(seed)
    net, reference = build(text, backend=Poisoned()), build(text, backend=exact())
    names = list(net.layer_dict)
    cut = 1 + seed % (len(names) - 1)
    for each in net, reference:
        fill_inputs(each, seed)
    net.forward(end=names[cut - 1]), net.forward(start=names[cut])
    net.backward(end=names[cut]), net.backward(start=names[cut - 1])
    reference.forward(), reference.backward()
    assert_alike(gradients(net), gradients(reference))


@pytest.mark.parametrize("seed", SEEDS)
def test_inference_with_folded_and_packed_weights(seed):
    text, blobs = random_graph(seed)
    nets = build(text, netrun.TEST, backend=Poisoned(), keep=blobs[-1:]), build(text, backend=exact())
    for net in nets:
        fill_inputs(net, seed)
        net.forward()
    assert_alike(*({name: net.blobs[name].data for name in (blobs[-1], *net.outputs)} for net in nets))


@pytest.mark.parametrize("seed", SEEDS)
def test_solver_steps(seed):
    """The first batch of a step overwrites the gradients, and a second adds to them."""
    text, blobs = random_graph(seed)
    settings = f'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" random_seed: 1 iter_size: {1 + seed % 2}'
    write("net.prototxt", text)
    steps = []
    for options in {"backend": Poisoned(), "keep": some_kept(seed, blobs)}, {"backend": exact()}:
        solver = netrun.Solver(write("solver.prototxt", settings), **options)
        before = weights(solver.net)
        for inputs in range(2):
            for (name, index), values in before.items():
                solver.net.params[name][index].data[...] = values
            fill_inputs(solver.net, inputs)
            solver.step(1)
        steps.append({key: before[key] - values for key, values in weights(solver.net).items()})
    assert_alike(*steps)


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_are_the_slopes_of_the_loss(seed):
    """The backends share the gradient rules and the passes, so the reference needs a check of its own."""
    text, blobs = random_graph(seed)
    net, random = build(text, backend=exact(), keep=some_kept(seed, blobs)), np.random.default_rng(seed)
    fill_inputs(net, seed)
    for _ in range(2):
        net.forward()
        net.backward()
    for blob in (blob for owned in net.params.values() for blob in owned):
        start, direction, losses = blob.data.copy(), 1e-7 * random.standard_normal(blob.shape), []
        expected = (blob.diff * direction).sum()  # of two passes, and so of two steps
        for sign in 1, -1, 0:
            blob.data[...] = start + sign * direction
            losses.append(float(net.forward()["loss"]))
        assert losses[0] - losses[1] == pytest.approx(expected, rel=1e-4, abs=1e-12 * max(losses[2], 1))


@pytest.mark.parametrize("backend", [Poisoned, exact])
def test_accumulating_keeps_a_gate_that_was_fused(backend):
    net = build("force_backward: true\n" + source("x", 3, 2) + layer("PositiveScale", "x", "y"), backend=backend())
    net.params["y"][0].data[...] = -1, 1
    for passes in 1, 2:
        net.forward(x=np.ones((3, 2)))
        net.backward(y=np.ones((3, 2)))
        assert net.params["y"][0].diff.tolist() == [0, 3 * passes]
