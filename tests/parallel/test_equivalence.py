"""Several ranks give what one gives on the same total batch."""

import functools
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun.backends.cuda import driver
from netrun.plan.ops import Rule
from tests.conftest import REAL_GPU
from tests.helpers import assert_close, conv, data, dense, in_place, layer, norm, pool, project, weights, write
from tests.parallel.jobs import train
from tests.parallel.support import call, mpiexec

JOBS = [sys.executable, "-m", "tests.parallel.jobs"]
TRANSFORM = "scale: 0.01 mean_value: 100 crop_size: 6"
LOSS = layer("SoftmaxWithLoss", "scores label", "loss")
HEAD = in_place("Dropout", "pool") + dense("pool", "hidden", 9) + dense("hidden", "scores", 3) + LOSS
BODY = conv("data", "conv", 5) + in_place("ReLU", "conv") + pool("conv", "pool") + HEAD
PYTHON = layer("Python", "conv", "gained", 'python_param { module: "tests.parallel.layers" layer: "Gain" }')
SHARED = 'param { name: "w" }'
BODIES = {
    "python": conv("data", "conv", 5) + PYTHON + pool("gained", "pool") + HEAD,
    "shared": dense("data", "a", 8, extra="param { lr_mult: 0 }")
    + dense("a", "b", 8, extra=SHARED)
    + dense("b", "c", 8)
    + dense("c", "pool", 8, extra=SHARED)
    + HEAD,
}


def records(batch):
    return data("train_lmdb", batch, TRANSFORM + " mirror: true", "TRAIN") + data("test_lmdb", 3, TRANSFORM, "TEST")


def drawn(batch, phase="TRAIN"):
    shapes = f"shape {{ dim: [{batch}, 3, 64, 64] }} shape {{ dim: {batch} }}"
    fillers = 'data_filler { type: "gaussian" } data_filler { type: "constant" value: 1 }'
    return layer(
        "DummyData", "", "data label", f"include {{ phase: {phase} }} dummy_data_param {{ {shapes} {fillers} }}"
    )


def solver(name, net, settings="momentum: 0.9", max_iter=6, policy="fixed"):
    common = (
        f'base_lr: 0.01 lr_policy: "{policy}" max_iter: {max_iter} random_seed: 5 solver_mode: CPU weight_decay: 0.01'
    )
    tests = "display: 2 test_iter: 2 test_iter: 5 test_interval: 3"
    return Path(write(f"{name}.solver", f"{common} {tests} {settings} net_param {{ {net} }}"))


def cases(batch, whole):
    """`batch` is a rank's, and `whole` is one that the ranks cannot divide evenly."""
    for rule in Rule:
        momentum = 0 if rule in (Rule.AdaGrad, Rule.RMSProp) else 0.9
        settings = f'type: "{rule.name}" momentum: {momentum} delta: 1e-4 iter_size: 2 clip_gradients: 3'
        yield solver(rule.name, records(batch) + BODY, settings)
        yield solver(f"split_{rule.name}", records(whole) + BODY, settings)
    methods = 'type: "AdamW" delta: 1e-4 ema_decay: 0.5 rampup_epochs: 0.4 best_output: "loss" patience: 3'
    yield solver("methods", records(batch) + BODY, f"{methods} gamma: 0.5 plateau_winsize: [1, 1]", 9, "plateau")
    for name, body in BODIES.items():
        yield solver(name, records(batch) + body)
        yield solver(f"split_{name}", records(whole) + body)
    small = drawn(3, "TEST") + dense("data", "pool", 4) + HEAD
    yield solver("drawn", drawn(batch) + small, "clip_gradients: 1")
    yield solver("split_drawn", drawn(whole) + small, "clip_gradients: 1")


def run(how, ranks, tag="results"):
    if how == "mpi":
        return call(*mpiexec(ranks), *JOBS, tag)
    return call(*JOBS, tag, str(ranks), *["gpu"] * (how == "gpu"))


def result(name, rank=0, tag="results"):
    return pickle.loads(Path(tag, f"{name}-{rank}.pickle").read_bytes())


@functools.cache
def on_one_rank(batch, whole):
    return {path.stem: train(path) for path in cases(batch, whole)}


def check(how, ranks):
    project()
    whole = 2 * ranks + 1
    alone = on_one_rank(2 * ranks, whole)
    list(cases(2, whole))
    log = run(how, ranks)
    assert f"{ranks} ranks take a batch of {whole} in all (3 + 2" in log
    assert f"An epoch is {23 / whole:.6g} iterations" in log
    assert log.count("Optimization Done.") == len(alone)
    for name, (learned, figures) in alone.items():
        got = result(name)
        assert_close(got[0], learned, 2e-5)
        assert got[1] == pytest.approx(figures, rel=1e-4, abs=1e-6), name
        for rank in range(1, ranks):
            assert_close(result(name, rank)[0], got[0], 0, 0)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("how", ["workers", "mpi"])
def test_ranks_on_the_cpu(how, ranks):
    check(how, ranks)


def test_ranks_on_gpus(gpu, monkeypatch):
    ranks = driver.gpu_count() if REAL_GPU else 2
    if ranks < 2:
        pytest.skip("there is only one GPU")
    if not REAL_GPU:
        monkeypatch.setenv("NETRUN_GPU_OPTIONS", "graphs")
    check("gpu", ranks)


def test_snapshots_have_the_mean_statistics_and_resume_under_any_number_of_ranks():
    project()
    normed = norm("data") + BODY
    train(solver("from_one", records(6) + BODY, "momentum: 0.9 snapshot: 3"))
    want = train(solver("want", records(6) + normed))[0]
    Path("want.solver").unlink()
    shutil.copy("from_one_iter_3.solverstate", "to_two.solverstate")
    unbroken = weights(netrun.Net(write("net", records(6) + BODY), netrun.TRAIN, "from_one_iter_6.caffemodel"))
    solver("from_one", records(3) + normed).rename("normed.solver")
    solver("to_two", records(3) + BODY)
    solver("from_two", records(3) + BODY, "momentum: 0.9 snapshot: 3")
    run("workers", 2)

    assert_close(result("to_two")[0], unbroken, 2e-5)
    shutil.copy("from_two_iter_3.solverstate", "to_one.solverstate")
    assert_close(train(solver("to_one", records(6) + BODY))[0], unbroken, 2e-5)

    # The means are linear in the data, so the ranks' average is one rank's. The test's pass moved their own on.
    saved = netrun.Net(write("net", records(6) + normed), netrun.TRAIN, "normed_iter_6.caffemodel")
    alone = netrun.Net("net", netrun.TRAIN, "want_iter_6.caffemodel")
    means = [net.params["data_BatchNorm"][0].data for net in (saved, alone)]
    np.testing.assert_allclose(*means, atol=1e-5)
    own = [result("normed", rank)[0]["data_BatchNorm", 0] for rank in (0, 1)]
    np.testing.assert_allclose(np.mean(own, 0), want["data_BatchNorm", 0], atol=1e-5)
    assert np.abs(own[0] - own[1]).max() > 0.1
