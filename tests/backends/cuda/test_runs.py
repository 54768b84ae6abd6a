"""Whole commands with their default settings, on real or emulated GPUs."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from netrun.backends.cuda import driver
from netrun.formats.weights.caffemodel import read_weights
from tests.conftest import REAL_GPU
from tests.helpers import assert_close, database, write
from tests.parallel.support import NETRUN, ROOT, call

EMULATED = "EMU_BUILD" in os.environ
pytestmark = pytest.mark.skipif(not REAL_GPU, reason="needs a GPU, real or emulated")
emulated = pytest.mark.skipif(not EMULATED, reason="sets up the emulator's cards")


@pytest.fixture(autouse=True)
def lenet(gpu, monkeypatch):
    monkeypatch.delenv("NETRUN_GPU_CHECK")
    labels = np.arange(50) % 10
    images = np.random.default_rng(0).integers(0, 128, (50, 1, 28, 28)) + 127 * np.eye(28)[labels, None, None]
    database("lmdb", images, labels)


def train(name, *flags, batch=8, **variables):
    """Returns the log and the weights."""
    net = (ROOT / "prototxts/lenet/lenet_train_val.prototxt").read_text()
    net = re.sub(r"batch_size: \d+", f"batch_size: {batch}", re.sub(r'source: ".*?"', 'source: "lmdb"', net))
    settings = 'base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" max_iter: 8 snapshot: 4 random_seed: 1'
    settings += f' test_iter: 2 test_interval: 4 net: "{write("net.prototxt", net)}" snapshot_prefix: "{name}"'
    log = call(*NETRUN, "train", write("solver.prototxt", settings), *flags, **variables)
    assert "cuDNN has no plan" not in log and "CUDA graph" not in log
    stored = read_weights(f"{name}_iter_8.caffemodel")
    return log, {(layer, slot): x.values for layer, blobs in stored.items() for slot, x in enumerate(blobs)}


def test_lenet_trains_to_the_cpus_weights_on_one_gpu_and_two_and_repeats():
    tolerance = 1e-4 if EMULATED else 0.02  # the emulator does not round to tf32
    log, want = train("cpu", CUDA_VISIBLE_DEVICES="")
    assert "Using CPU" in log and "not a GPU" not in log
    log, once = train("one")
    options = "" if "NETRUN_GPU_OPTIONS" in os.environ else "autotune, graphs, overlap"
    assert re.search(f"Using GPU 0 .*{options}", log)
    assert_close(once, want, tolerance)
    log, again = train("again")
    assert "Checking GPU" not in log
    assert_close(again, once, 0, 0)
    assert_close(train("resumed", "--snapshot", "one_iter_4.solverstate")[1], once, 0, 0)
    if driver.gpu_count() > 1:
        log, shared = train("two", "--gpu", "0,1", batch=4)
        assert "2 ranks take a batch of 8" in log
        assert_close(shared, want, tolerance)
        resumed = train("two_resumed", "--gpu", "0,1", "--snapshot", "two_iter_4.solverstate", batch=4)[1]
        assert_close(resumed, shared, 0, 0)


@emulated
def test_a_busy_gpu_is_named_and_does_not_stop_another():
    assert "Using GPU 1" in train("other", "--gpu", "1", EMU_BUSY="0")[0]
    said = call(*NETRUN, "train", "solver.prototxt", "--gpu", "0", ok=False, EMU_BUSY="0")
    assert re.fullmatch("netrun: error: GPU 0 failed .*another process has it to itself.*\n", said)


@emulated
def test_no_thread_takes_another_gpu():
    database("large", np.zeros((4, 3, 100, 100)), range(4))
    script = """if True:
        import concurrent.futures, gpu_emulator, netrun
        from tests.helpers import build, data
        netrun.set_mode_gpu()
        netrun.set_device(1)
        net = build(data("large", 4))
        for _ in range(4):
            concurrent.futures.ThreadPoolExecutor().submit(net.forward).result()
        print("contexts:", gpu_emulator.counter("contexts"))"""
    assert "contexts: 2" in call(sys.executable, "-c", script, NETRUN_GPU_CHECK="0")


@emulated
@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"EMU_SM": "70"}, r"GPU 0 has compute capability 7.0, .*'\.\[cuda12\]'"),
        ({"EMU_DRY": "1"}, "GPU 0 failed its check in tf32: wrong numbers"),  # a card that computes nothing
    ],
)
def test_a_card_that_will_not_do_gets_one_line_and_the_cpu(variables, reason):
    if "EMU_DRY" in variables:  # what is learnt must not be remembered for the working card
        variables = variables | {"EMU_MEGABYTES": "4321"}
    log = train("run", **variables)[0]
    assert len(re.findall(f"Running on the CPU, not a GPU: {reason}", log)) == 1
    assert "Using CPU" in log and Path("run_iter_8.solverstate").exists()


def test_a_forked_process_is_told_to_spawn():
    script = """if True:
        import multiprocessing, netrun
        netrun.set_mode_gpu()
        child = multiprocessing.get_context("fork").Process(target=netrun.set_mode_gpu)
        child.start()
        child.join()"""
    assert 'forked after using it; use multiprocessing\'s "spawn"' in call(sys.executable, "-c", script)
