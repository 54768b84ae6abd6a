"""Blobs that passes do not store read as if they did."""

import copy
import gc
import os
import weakref

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import CpuBackend
from netrun.backends.cuda.backend import CudaBackend
from netrun.net.runtime import planned_stage
from netrun.net.runtime.hidden import blobs as hiding
from netrun.net.runtime.hidden.replay import PastPass
from tests.helpers import assert_close, build, conv, dense, exact, in_place, layer, norm, pool, project, source, write
from tests.plan.nets import random_net

SEEDS = range(int(os.environ.get("NETRUN_TEST_SEEDS", "20")))
CHAIN = (
    source("x", 2, 3, 12, 12)
    + conv("x", "c", 4)
    + layer("BatchNorm", "c", "n")
    + layer("Scale", "n", "s")
    + layer("ReLU", "s", "r")
    + conv("r", "y", 2)
)
DOUBLE = """
import netrun

class Double(netrun.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data
    def backward(self, top, down, bottom):
        bottom[0].diff[...] = 2 * top[0].diff
"""


@pytest.fixture(autouse=True)
def even_in_small_nets(monkeypatch):
    monkeypatch.setattr(hiding, "COPY_COST", 0)


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each pass that is run again."""
    found, replay = [], PastPass.replay
    monkeypatch.setattr(PastPass, "replay", lambda *arguments: found.append(1) or replay(*arguments))
    return found


def hidden(net):
    return set().union(*(program.hidden for program in net.executor.programs()))


def script(seed, backend):
    """Does things to a solver's nets at random, and returns all that it saw."""
    random, seen, held = np.random.default_rng(seed), {}, []
    text = random_net(seed).replace("force_backward: true", "force_backward: true" * (seed % 3 == 0))
    text = text.replace("[3, ", "[9, ", 1)  # so that the blobs outweigh the weights
    if seed % 4 == 1:
        text += layer("Python", "b7", "p", 'python_param { module: "doubling" layer: "Double" }')
    text += layer("DummyData", "", "noise", 'dummy_data_param { shape { dim: 40 } data_filler { type: "gaussian" } }')
    text += layer("AbsVal", "noise", "size") + layer("Reduction", "size", "total")
    text += layer("TanH", "p" if seed % 4 == 1 else "b7", "t") + pool("t", "u") + layer("Flatten", "u", "f")
    text += layer("Reduction", "f", "loss", "loss_weight: 0.01")
    settings = 'base_lr: 0.002 lr_policy: "fixed" random_seed: 1 test_iter: 1 test_interval: 3 iter_size:'
    solver = netrun.Solver(write("s", f'net: "{write("n", text)}" {settings} {1 + seed % 2}'), backend=backend)
    solver.listeners.clear()
    alone = build(text.replace("force_backward: true", ""), netrun.TEST, backend=backend)
    for net in alone, solver.test_nets[0]:
        for name, blobs in net.params.items():
            for blob in blobs if name.endswith("BatchNorm") else ():
                blob.data[...] = 1
    nets = [solver.net, solver.test_nets[0], alone]
    for net in nets:
        net.blobs["x"].data[...] = random.standard_normal(net.blobs["x"].shape)

    for turn in range(30):
        net = nets[random.integers(3)]
        name = random.choice([name for name in net.blobs if "split" not in name])
        weights = net.params[random.choice(list(net.params))][0] if net.params else net.blobs["x"]
        x, layers = net.blobs["x"], list(net.top_names)
        match random.choice(16, p=np.array([5, 5, 2, 2, 2, 2, 1, 1, 4, 3, 1, 1, 1, 1, 1, 1]) / 33):
            case 0:
                solver.step(random.integers(1, 3))
            case 1:
                seen[turn] = net.forward()["loss"].copy()
            case 2:
                seen[turn] = net.forward([name], x=random.standard_normal(x.shape))[name].copy()
            case 3:
                x.data[...] = random.standard_normal(x.shape)
            case 4:
                weights.data[...] *= 0.8
            case 5:
                held.append(weights.data)
            case 6:
                for array in held:
                    array *= 0.9
                seen |= {(turn, index): array.copy() for index, array in enumerate(held)}
            case 7:
                held.append(net.blobs[name].data)
            case 8:
                seen[turn] = net.blobs[name].data.copy()
            case 9:
                seen[turn] = net.blobs[name].diff.copy()
            case 10:
                net.forward()
                weights.data[...] *= 0.8
                net.backward()
                seen[turn] = weights.diff.copy()
            case 11:
                net.forward()
                net.forward(start=random.choice(layers))
            case 12:
                x.reshape(random.integers(7, 10), *x.shape[1:])
                net.forward(x=random.standard_normal(x.shape))
            case 13:
                solver.net.save("w.caffemodel")
                alone.copy_from("w.caffemodel")
            case 14:
                seen[turn] = copy.deepcopy(net.blobs[name]).data
            case 15 if turn > 20:
                alone.share_with(solver.net)
    for index, net in enumerate(nets):
        for name, blob in net.blobs.items():
            seen |= {(index, name, "diff"): blob.diff.copy(), (index, name, "data"): blob.data.copy()}
    return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_sees_what_it_would_if_all_were_stored(seed, monkeypatch, tmp_path, replays):
    write("doubling.py", DOUBLE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(planned_stage, "PATIENCE", 2)
    on_cpu = seed == 7
    got = script(seed, CpuBackend(2) if on_cpu else exact())
    assert replays
    monkeypatch.setattr(hiding.HiddenBlobs, "of", lambda self, graph: frozenset())
    want = script(seed, CpuBackend(2) if on_cpu else exact())
    assert_close(got, want, *(() if on_cpu else (1e-9, 1e-12)))


def test_a_default_net_has_the_plan_of_one_that_keeps_nothing():
    nets = [build(CHAIN, netrun.TEST, keep=keep) for keep in (None, ())]
    for net in nets:
        net.forward()
    plans = [net.executor.programs()[0].plan for net in nets]
    assert [node.op for node in plans[0].forward] == [node.op for node in plans[1].forward]
    assert plans[0].size == plans[1].size


def test_a_blob_that_was_asked_for_is_stored_from_then_on(replays):
    net = build(CHAIN, netrun.TEST)
    assert [blob.data.shape for blob in net.blobs.values()]  # before any pass, which does not count
    net.forward(["c"])
    assert hidden(net) == {"n", "s", "r"} and not replays
    for _ in range(3):
        net.forward()
        assert net.blobs["n"].data.shape == net.blobs["r"].data.shape
    assert hidden(net) == {"s"} and len(replays) == 1


def test_weights_that_outweigh_the_blobs_are_not_copied():
    text = source("x", 1, 100) + dense("x", "a", 100) + in_place("ReLU", "a") + dense("a", "b", 2)
    trained = build(text)
    assert hidden(build(text, netrun.TEST)) == {"a"}
    assert not hidden(build(text, netrun.TEST, share=trained))


def test_a_hidden_blob_outlives_its_net_and_makes_no_cycle():
    net, x = build(source("x", 4) + layer("Exp", "x", "e") + layer("Log", "e", "y"), netrun.TEST), np.arange(4.0)
    net.forward(x=x)
    blob, keeper = net.blobs["e"], weakref.ref(net.blobs["e"].keeper)
    gc.disable()
    try:
        del net
        np.testing.assert_allclose(blob.data, np.exp(x), rtol=1e-6)
        del blob
        assert keeper() is None
    finally:
        gc.enable()


def test_reading_hidden_blobs_does_not_change_the_training():
    solvers = [netrun.get_solver(project(), keep=keep) for keep in (None, ())]
    for turn in range(4):
        for solver in solvers:
            solver.step(1)
        if turn == 1:
            assert solvers[0].net.blobs["conv"].diff.any() and solvers[0].net.blobs["pool"].data.any()
    got, want = ({name: blobs[0].data for name, blobs in solver.net.params.items()} for solver in solvers)
    assert_close(got, want)


def test_the_norm_of_a_past_batch_is_not_that_of_newer_statistics():
    text = source("x", 8, 2, 6, 6) + conv("x", "c", 2) + norm("c") + layer("ReLU", "c", "y")
    trained = build(text)
    tested, x = build(text, netrun.TEST, share=trained), np.random.default_rng(0).standard_normal((8, 2, 6, 6))
    trained.forward(x=x)
    y = tested.forward(x=x)["y"]
    trained.forward(x=5 * x + 3)
    assert hidden(tested) == {"c"}
    np.testing.assert_allclose(tested.blobs["c"].data.clip(0), y, atol=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_a_gpu_computes_hidden_blobs_from_the_weights_before_the_update(gpu, replays, precision, tolerance):
    text = source("x", 4, 8, 6, 6) + conv("x", "c", 8) + layer("TanH", "c", "t") + conv("t", "d", 8, "kernel_size: 1")
    text += layer("Reduction", "d", "loss", "loss_weight: 0.05 reduction_param { operation: SUMSQ }")
    path, seen = write("s", f'net: "{write("n", text)}" base_lr: 0.1 lr_policy: "fixed" random_seed: 1'), []
    for backend in CudaBackend(0, precision), exact():
        solver = netrun.Solver(path, backend=backend)
        solver.net.blobs["x"].data[...] = np.random.default_rng(0).standard_normal((4, 8, 6, 6))
        solver.step(2)
        seen.append(
            {(name, side): getattr(solver.net.blobs[name], side) for name in "ctd" for side in ("diff", "data")}
        )
    assert len(replays) == 2
    assert_close(*seen, tolerance)
