"""Choosing cuDNN's plans: by timing, repeatably, and within the memory that there is."""

import ctypes
import math

import pytest

from netrun.backends.cuda import autotune, device
from netrun.errors import DeviceError
from tests.backends.cuda import stand_in
from tests.backends.cuda.on_gpu import Watched, on_stand_in
from tests.helpers import assert_close, build, conv, exact, in_place, run, source

pytestmark = pytest.mark.usefixtures("gpu")
TEXT = "force_backward: true\n" + source("x", 2, 8, 5, 5) + conv("x", "y", 8) + in_place("ReLU", "y")


@pytest.fixture(autouse=True)
def everything_is_timed(monkeypatch):
    monkeypatch.setattr(autotune, "WORTH_TIMING", 0)


@pytest.fixture
def three_plans(monkeypatch):
    """The stand-in's plans 1 to 3, each faster than the last, with ten times the workspace. Lists those that run."""
    ran, execute = [], stand_in.Graph.execute_plan_at_index

    class Graph(stand_in.Graph):
        def __init__(self, **options):
            super().__init__(**options)
            self.get_execution_plan_count = lambda: 4
            self.get_workspace_size_plan_at_index = lambda index: 10 ** (4 + index)
            self.deselect_workspace_greater_than = lambda limit: setattr(self, "limit", limit)

        def build_plan_at_index(self, index):
            super().build_plan_at_index(index and self.get_workspace_size_plan_at_index(index) <= self.limit)

        def execute_plan_at_index(self, addresses, workspace, index, handle):
            ran.append(index)
            execute(self, addresses, workspace, 1, handle)
            if index == getattr(Graph, "faulty", None):
                stand_in.enqueue(lambda: ctypes.memset(addresses[self._result.uid], 0x42, 4))

    monkeypatch.setattr(stand_in.cudnn, "pygraph", Graph)
    monkeypatch.setattr(device.Device, "milliseconds", lambda _, call: call() or 10 - ran[-1])
    return ran


def used(backend, ran):
    """The plans that a second pass runs, which must be right."""
    net, want = build(TEXT, backend=backend), run(build(TEXT, backend=exact()))
    run(net)
    net = build(TEXT, backend=backend)
    ran.clear()
    assert_close(run(net), want)
    return set(ran)


def test_timed_plans_are_right_and_the_choice_is_remembered(monkeypatch):
    first = Watched(options=["autotune"])
    used(first, [])
    assert len(first.choices()) == 3
    monkeypatch.setattr(device.Device, "milliseconds", None)
    used(second := Watched(options=["autotune"]), [])
    assert second.choices() == first.choices()


@on_stand_in
def test_the_fastest_plan_wins_unless_its_numbers_are_wrong(three_plans, monkeypatch):
    assert used(Watched(options=[]), three_plans) == {1}
    assert used(Watched(options=["autotune"]), three_plans) == {3}
    stand_in.cudnn.pygraph.faulty = 3
    monkeypatch.setattr(device.Notes, "read", lambda *_: None)
    assert used(Watched(options=["autotune"]), three_plans) == {2}


@on_stand_in
def test_where_only_wrong_plans_are_allowed_none_is_used(monkeypatch):
    monkeypatch.setattr(autotune._Trial, "milliseconds", lambda *_: math.inf)
    with pytest.raises(DeviceError, match="plans for filters of 8 x 8 x 3 x 3 .* give wrong numbers"):
        used(Watched(options=["autotune"]), [])


@on_stand_in
def test_a_trial_that_lacked_memory_is_made_again_by_a_later_run(three_plans, monkeypatch):
    def lack(*_):
        raise device.OutOfMemoryError("full")

    with monkeypatch.context() as patch:
        patch.setattr(autotune, "_Trial", lack)
        assert used(Watched(options=["autotune"]), three_plans) == {1}
    assert used(Watched(options=["autotune"]), three_plans) == {3}


@on_stand_in
def test_a_resumed_run_takes_its_snapshots_plans_whatever_this_machine_found(three_plans):
    used(first := Watched(options=["autotune"]), three_plans)
    resumed = Watched(options=["autotune"])
    resumed.adopt({key: name.replace("3", "2") for key, name in first.choices().items()})
    assert used(resumed, three_plans) == {2}


@on_stand_in
def test_changing_shapes_end_the_timing():
    backend = Watched(options=["autotune"])
    net = build(TEXT, backend=backend)
    for side in range(5, 17):
        net.blobs["x"].reshape(1, 8, side, 5)
        net.forward()
    assert len(backend.choices()) == autotune.MOST_SHAPES


@on_stand_in
def test_a_workspace_that_does_not_fit_gives_way_to_a_leaner_plan(three_plans, monkeypatch):
    used(first := Watched(options=["autotune"]), three_plans)
    backend = Watched(options=["autotune"])
    backend.adopt(first.choices())
    monkeypatch.setattr(stand_in.state, "memory", 5 * 10**6)
    assert used(backend, three_plans) == {1}


@on_stand_in
def test_a_bare_plan_is_charged_for_the_epilogue_that_it_leaves():
    """On the stand-in, every call takes the same time."""
    used(backend := Watched(options=["autotune"]), [])
    assert sorted(name.split()[0] for name in backend.choices().values()) == ["bare", "bare", "fused"]
