"""Kills, full disks, pruning, and choosing the snapshot to resume from."""

import errno
import gc
import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from netrun import NetrunError
from netrun.data.database import DatabaseImages
from netrun.solver import Listener
from netrun.workflows.train import prepare
from tests.helpers import RANDOM, assert_close, data, dense, layer, project, weights, write
from tests.parallel.support import ROOT, call


def saved(folder="out"):
    """The iterations that have both files."""
    states = Path(folder).glob("run_iter_*.solverstate")
    return sorted(int(path.stem[9:]) for path in states if path.with_suffix(".caffemodel").exists())


def contents(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).iterdir()}


def trained(settings, **options):
    solver = prepare(project(settings), **options)
    solver.solve()
    return solver


def resumed_at():
    return prepare("solver.prototxt", resume=True).iter


@pytest.mark.parametrize("ranks", ["1", "2"])
@pytest.mark.posix
def test_killed_runs_end_with_the_bytes_of_an_unbroken_one(ranks):
    assert "an unbroken run's" in call(sys.executable, ROOT / "tools/kill-check", "--kills", "2", "--ranks", ranks)


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_recurrent_states_are_resumed_even_after_a_stop_within_a_test(kind):
    path = project(f"max_iter: 8 test_iter: 3 test_interval: 4 snapshot_format: {kind}")
    ones = 'dummy_data_param { shape { dim: [4, 3] } data_filler { type: "constant" value: 1 } }'
    text = data("train_lmdb", 4, "scale: 0.01") + layer("DummyData", "", "cont", ones)
    text += layer("LSTM", "data cont", "h", f"recurrent_param {{ num_output: 5 {RANDOM} }}") + dense("h", "scores", 3)
    write("net.prototxt", text + layer("SoftmaxWithLoss", "scores label", "loss"))
    unbroken, stopped = prepare(path), prepare(path)
    unbroken.solve()
    shutil.rmtree("out")
    loader = stopped.test_nets[0].wiring.layers[0].layer.loader
    loader.take = lambda take=loader.take: setattr(stopped, "stop_requested", stopped.iter == 4) or take()
    stopped.solve()
    resumed = prepare(path, resume=True)
    assert resumed.iter == 4
    resumed.solve()
    assert_close(weights(resumed.net), weights(unbroken.net), 0, 0)
    for state, want in zip(resumed.replica.carried(False), unbroken.replica.carried(False), strict=True):
        assert_close({0: state.values}, {0: want.values}, 0, 0)


def test_resume_starts_afresh_and_then_ignores_the_weights():
    trained('max_iter: 1 snapshot_prefix: "first"')
    options = {"weights": ["first_iter_1.caffemodel"], "resume": True}
    want = trained('max_iter: 6 snapshot_prefix: "want"', **options)
    trained("max_iter: 3", **options)
    assert_close(weights(trained("max_iter: 6", **options).net), weights(want.net), 0, 0)


def test_resume_passes_over_what_is_not_whole(logged):
    trained("max_iter: 8 snapshot: 2")
    os.truncate("out/run_iter_8.solverstate", 100)
    os.truncate("out/run_iter_6.caffemodel", 100)
    Path("out/run_iter_4.caffemodel").unlink()
    Path("out/.run.123.partial").mkdir()
    assert resumed_at() == 2
    assert logged.text.count("Passing over") == 3
    assert not list(Path("out").glob(".*"))


def test_resume_finds_the_furthest_snapshot_of_a_copied_folder():
    trained("max_iter: 10 snapshot: 2")
    os.utime("out/run_iter_4.solverstate", (2**32, 2**32))
    assert resumed_at() == 10


def test_resume_follows_a_branch_that_has_not_got_as_far():
    trained("max_iter: 10 snapshot: 2")
    trained("max_iter: 5 snapshot: 2 base_lr: 0.001", snapshot="out/run_iter_2.solverstate")
    os.utime("out/run_iter_5.solverstate", (2**32, 2**32))
    assert resumed_at() == 5


def test_a_resumed_run_neither_takes_up_nor_overwrites_another_runs_snapshots():
    trained("max_iter: 6 snapshot: 6")
    earlier = contents("out")
    trained("max_iter: 2 snapshot: 2 base_lr: 0.001")
    os.utime("out/run_iter_2.solverstate", (2**32, 2**32))
    assert resumed_at() == 2
    trained("max_iter: 8 snapshot: 2 base_lr: 0.001", resume=True)
    assert (saved(), contents("out/run.previous-1")) == ([2, 4, 6, 8], earlier)


def test_keep_prunes_only_this_runs_files_across_resumes():
    trained("max_iter: 3 snapshot: 1 random_seed: 4")
    trained("max_iter: 15 snapshot: 5")
    trained("max_iter: 25 snapshot: 5", resume=True, keep=3)
    assert saved() == [1, 2, 3, 15, 20, 25]
    trained("max_iter: 40 snapshot: 13", keep=1)
    assert saved() == [1, 2, 3, 15, 20, 25, 40]
    assert len(contents("out")) == 14


@pytest.mark.parametrize("successes", [0, 1])
def test_a_full_disk_keeps_the_earlier_snapshots_and_says_so(successes, monkeypatch):
    solver = prepare(project("snapshot: 2"), keep=1)
    solver.step(2)
    before, calls = contents("out"), iter(range(9))

    def fsync(descriptor):
        if next(calls) >= successes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(NetrunError, match=r"write out.run_iter_4\.\w+: No space left.*earlier snapshots are intact"):
        solver.step(2)
    assert contents("out") == before


def test_a_stop_during_the_last_test_leaves_a_snapshot():
    solver = prepare(project("max_iter: 2 test_iter: 1 test_interval: 2 snapshot_after_train: false"))

    class Stopper(Listener):
        def testing(self, iteration, index):
            solver.stop_requested = iteration == 2

    solver.listeners.append(Stopper())
    solver.solve()
    assert saved() == [2]


def test_any_error_in_a_loading_thread_reaches_the_caller(monkeypatch):
    solver = prepare(project())
    monkeypatch.setattr(DatabaseImages, "find", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            solver.step(20)


def test_reading_an_lmdb_writes_nothing():
    project()
    Path("train_lmdb/lock.mdb").unlink()
    before = contents("train_lmdb")
    prepare("solver.prototxt").step(10)
    assert contents("train_lmdb") == before


def test_iterations_leave_no_objects_behind():
    solver = prepare(project("snapshot: 50 test_iter: 1 test_interval: 10 display: 5"), keep=1)
    solver.listeners.clear()
    counts = []
    for _ in range(2):
        solver.step(1000)
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 500
