"""The two layers against their formulas."""

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import CpuBackend
from netrun.errors import DefinitionError
from netrun.plan.ops.objectives.boltzmann import Bernoulli
from tests.helpers import RANDOM, Poisoned, assert_close, build, dense, exact, layer, run, source, write

PEEPHOLE = "force_backward: true\n" + source("x", 5, 3, 4) + source("label", 5, 3)
PEEPHOLE += layer("PeepholeLSTM", "x label", "y", f"recurrent_param {{ num_output: 6 {RANDOM} }}")
RBM = source("x", 7, 2, 3, 2) + layer("Parameter", "", "a", "parameter_param { shape { dim: 12 } }")
RBM += layer("RBM", "x a", "error hidden", f"rbm_param {{ num_output: 5 {RANDOM} }}", name="rbm")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_peephole_formulas():
    net = build(PEEPHOLE, backend=exact())
    got = run(net)
    W, b, U, C, Co = (blob.data for blob in net.params["y"])
    h = c = np.zeros((3, 6))
    for x, cont, y in zip(got["x.data"], got["label.data"], got["y.data"], strict=True):
        h, c = h * cont[:, None], c * cont[:, None]
        i, f, o, g = np.split(x @ W.T + h @ U.T + b, 4, 1)
        c = sigmoid(i + c @ C[:6].T) * np.tanh(g) + sigmoid(f + c @ C[6:].T) * c
        h = sigmoid(o + c @ Co.T) * np.tanh(c)
        np.testing.assert_allclose(y, h, rtol=1e-12)


def test_peephole_runs_on_tuned_kernels_alone():
    backend = Poisoned()
    assert_close(run(build(PEEPHOLE, backend=backend)), run(build(PEEPHOLE, backend=exact())))
    assert not backend.untuned


@pytest.mark.parametrize("text", [PEEPHOLE, RBM], ids=["peephole", "rbm"])
def test_on_a_gpu(gpu, text):
    want = run(build(text, backend=exact()))
    netrun.set_mode_gpu()
    netrun.set_precision("float32")
    assert_close(run(build(text)), want)


@pytest.mark.parametrize(("backend", "tolerance"), [(exact, 1e-7), (CpuBackend, 1e-5)])
def test_the_solver_updates_an_rbm_by_the_formulas(backend, tolerance):
    settings = 'base_lr: 0.05 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01 random_seed: 1'
    solver = netrun.SGDSolver(write("s", f"net_param {{ {RBM} }} {settings}"), backend=backend())
    net, random = solver.net, np.random.default_rng(0)
    net.params["a"][0].data[...] = random.standard_normal(12)
    blobs, history, rbm = [*net.params["rbm"], *net.params["a"]], [0, 0, 0], net.wiring.layers[-1].layer
    fed, feed = [], rbm.feed
    rbm.feed = lambda *arguments: fed.extend(feed(*arguments)) or fed[-1:]
    for _ in range(3):
        net.blobs["x"].data[...] = random.random((7, 2, 3, 2))
        v, (W, b, a) = net.blobs["x"].data.reshape(7, 12).astype(float), (blob.data.astype(float) for blob in blobs)
        solver.step(1)
        p = sigmoid(v @ W.T + b)
        new_v = sigmoid(Bernoulli().compute(np, p, fed[-1]) @ W + a)
        new_p = sigmoid(new_v @ W.T + b)
        gradients = new_p.T @ new_v - p.T @ v, (new_p - p).sum(0), (new_v - v).sum(0)
        assert net.blobs["error"].data == pytest.approx(((v - new_v) ** 2).sum() / 7, rel=tolerance)
        np.testing.assert_allclose(net.blobs["hidden"].data, p, atol=tolerance)
        for index, before in enumerate((W, b, a)):
            history[index] = 0.9 * history[index] + 0.05 * (gradients[index] / 7 + 0.01 * before)
            np.testing.assert_allclose(blobs[index].data, before - history[index], atol=tolerance)
    assert len({keys.tobytes() for keys in fed}) == 3


def test_units_fire_with_their_probabilities():
    p = np.tile(np.float32([0, 0.1, 0.5, 0.5, 1]), (20000, 1))
    fired = Bernoulli().compute(np, p, np.random.default_rng(0).integers(2**32, size=len(p), dtype=np.uint32))
    assert not fired[:, 0].any() and fired[:, 4].all()
    np.testing.assert_allclose(fired.mean(0), p[0], atol=0.01)
    assert (fired[:, 2] & fired[:, 3]).mean() == pytest.approx(0.25, abs=0.01)


def test_an_rbm_teaches_no_layer_below_it():
    below = source("z", 7, 3) + dense("z", "x", 12)
    got = run(build(below + RBM.split("\n", 1)[1].replace('top: "hidden"', "")))
    assert got["rbm/0.diff"].any() and not got["x/0.diff"].any()


def test_a_visible_bias_of_the_wrong_size():
    with pytest.raises(DefinitionError, match="a sample has 12 values, but the visible bias is 11"):
        build(RBM.replace("dim: 12", "dim: 11"))
