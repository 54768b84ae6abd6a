"""Spare snapshots, which a team gets if its launcher may kill it."""

from pathlib import Path
from types import SimpleNamespace

import pytest

import netrun
from netrun.parallel.team import Team
from netrun.solver.checkpoints import spare
from tests.helpers import project


def saved():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path("out").glob("*.solverstate"))


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(Team, "killed_without_warning", True)
    monkeypatch.setattr(spare.SpareClock, "due", lambda self: True)


def test_only_the_newest_stays_and_it_displaces_none_that_was_asked_for(always):
    solver, seen = netrun.get_solver(project("max_iter: 8 snapshot: 3 snapshot_after_train: false")), []
    solver.snapshots.keep = 1
    solver.add_callback(lambda: seen.append(saved()), lambda: None)
    solver.solve()
    assert seen == [[], [1], [2], [3], [3, 4], [3, 5], [6], [6, 7]]
    assert sorted(path.name for path in Path("out").iterdir()) == ["run_iter_6.caffemodel", "run_iter_6.solverstate"]


def test_a_solver_that_asks_for_no_snapshots_gets_none(always):
    netrun.get_solver(project("snapshot_after_train: false")).step(3)
    assert saved() == []


def test_resuming_from_one_repeats_the_unbroken_run(always):
    netrun.get_solver(project("max_iter: 9")).step(5)
    resumed = netrun.get_solver("solver.prototxt")
    assert saved() == [4]
    resumed.solve(resumed.newest_snapshot())
    netrun.get_solver(project('max_iter: 9 snapshot_prefix: "whole/run"')).solve()
    assert Path("out/run_iter_9.caffemodel").read_bytes() == Path("whole/run_iter_9.caffemodel").read_bytes()


@pytest.mark.parametrize(("age", "cost", "wait"), [(2, 0.001, 1), (1000, 0.1, 100), (1e5, 1, 300), (1000, 5, 500)])
def test_the_time_until_the_next(age, cost, wait, monkeypatch):
    now = 0
    monkeypatch.setattr(spare, "time", SimpleNamespace(monotonic=lambda: now))
    clock, now = spare.SpareClock(), age - cost
    with clock.writing():
        now = age
    now = age + 0.99 * wait
    assert not clock.due()
    now = age + 1.01 * wait
    assert clock.due()
