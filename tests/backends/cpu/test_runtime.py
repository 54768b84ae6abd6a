"""The thread pool, and the tile shapes of other processors."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import CpuBackend, thread_pool
from netrun.backends.cpu.jit import machine
from tests.helpers import build, conv, dense, norm, project, run, source, weights

NET = "force_backward: true\n" + source("x", 8, 16, 20, 20) + conv("x", "a", 32) + norm("a") + dense("a", "y", 10)


def same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_the_same_threads_give_the_same_bits(threads):
    results = []
    for pause in 0, 0.05, 0:  # the pause lets the workers fall asleep
        time.sleep(pause)
        results.append(run(build(NET, backend=CpuBackend(threads))))
    assert same(results[0], results[1])
    assert same(results[0], results[2])


def test_nets_run_from_several_threads_at_once():
    want = run(build(NET))
    with ThreadPoolExecutor(4) as threads:
        assert all(same(want, got) for got in threads.map(run, [build(NET) for _ in range(12)]))


def test_a_net_does_not_wait_for_anothers_pass():
    busy = CpuBackend(2)
    other, net = build(NET, backend=busy), build(NET, backend=CpuBackend(2))
    with ThreadPoolExecutor(1) as threads, busy._pool._turn:  # as in the middle of a pass
        got = threads.submit(run, net).result(timeout=60)
    assert same(got, run(other))


def started_by(call):
    before = set(threading.enumerate())
    return call(), set(threading.enumerate()) - before


def all_end(threads):
    for thread in threads:
        thread.join(60)
    return not any(thread.is_alive() for thread in threads)


def test_workers_end_with_their_net(monkeypatch):
    monkeypatch.setattr(thread_pool, "IDLE_SECONDS", 1000)
    net, workers = started_by(lambda: build(NET, backend=CpuBackend(4)))
    assert not workers
    _, workers = started_by(lambda: run(net))
    assert len(workers) == 3
    net = None
    gc.collect()
    assert all_end(workers)


def test_idle_workers_end_and_are_started_again(monkeypatch):
    monkeypatch.setattr(thread_pool, "IDLE_SECONDS", 0.05)
    net, results = build(NET, backend=CpuBackend(3)), []
    for _ in range(2):
        net.clear_param_diffs()
        result, workers = started_by(lambda: run(net))
        results.append(result["y.data"])
        assert all_end(workers)
        assert all(worker.ended for worker in net.parameters.backend._pool._workers.values())
    assert np.array_equal(*results)


def test_a_pass_needs_no_worker_to_start(monkeypatch):
    want = run(build(NET, backend=CpuBackend(3)))
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start new thread")))
    assert same(want, run(build(NET, backend=CpuBackend(3))))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_training_goes_on_in_a_forked_child():
    solver = netrun.get_solver(project())
    solver.step(3)
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def child():
        solver.step(20)
        results.put(weights(solver.net))

    process = context.Process(target=child, daemon=True)
    process.start()
    solver.step(20)
    assert same(weights(solver.net), results.get(timeout=60))
    process.join(60)
    assert process.exitcode == 0


def test_kernels_leave_the_callers_denormals_alone():
    run(build(NET))
    assert np.float32(1e-38) / np.float32(10) > 0


@pytest.mark.parametrize("vectors", sorted({"avx512", "avx2", "neon"} - {machine.VECTORS}))
def test_other_vector_widths(vectors):
    tests = Path(__file__).with_name("test_ops.py")
    command = [sys.executable, "-m", "pytest", "-q", "-x", tests, "-k", "not winograd or 3-4 or 5-4"]
    done = subprocess.run(command, env=os.environ | {"NETRUN_VECTORS": vectors}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
