"""Work and memory grow no faster than the job. They are counted, never timed."""

import numpy as np
import pytest

import netrun
from netrun.net.runtime import packed_weights, planned_stage
from netrun.net.runtime.sizes import programs
from tests.helpers import assert_close, build, conv, exact, in_place, layer, norm, project, source


@pytest.fixture
def plans(monkeypatch):
    made, make_plan = [], planned_stage.make_plan
    monkeypatch.setattr(planned_stage, "make_plan", lambda *arguments: made.append(make_plan(*arguments)) or made[-1])
    return made


def chain(depth):
    blocks = (conv(f"c{i}", f"c{i + 1}", 2, "kernel_size: 1") + norm(f"c{i + 1}") for i in range(depth))
    return source("c0", 1, 2, 3, 3) + "".join(blocks)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_walk_through_the_layers_takes_a_few_plans(plans, stride):
    net = build(chain(15), netrun.TEST)
    for first in range(0, 46, stride):
        net._forward(first, first + stride - 1)
    assert len(plans) <= planned_stage.MOST_CUTS + 2


def test_layers_are_fused_again_after_whole_passes(plans):
    net, x = build(chain(3), netrun.TEST), np.ones((1, 2, 3, 3))
    fused = net.forward(c0=x)["c3"].copy()
    net.forward(end="c2")
    for _ in range(planned_stage.PATIENCE + 1):
        net.forward()
    assert [len(plan.cuts) for plan in plans] == [0, 1, 0]
    np.testing.assert_array_equal(net.blobs["c3"].data, fused)


def test_packed_weights_keep_to_their_budget(monkeypatch):
    monkeypatch.setattr(packed_weights, "LEAST_BUDGET", 0)
    text = source("x", 1, 64, 4, 4) + conv("x", "y", 64, "kernel_size: 3 pad: 1") + in_place("ReLU", "y")
    net, reference, seen = build(text, netrun.TEST), build(text, netrun.TEST, backend=exact()), {}
    for side in [1, 2, 4, 6, 8, 12, 18, 24] * 2:
        x = np.random.default_rng(side).standard_normal((1, 64, side, side))
        for each in net, reference:
            each.blobs["x"].reshape(*x.shape)
        assert_close(net.forward(x=x), reference.forward(x=x))
        stage = net.executor.stages[0]
        held = {r: p.arrays[value].nbytes for p in stage._programs._programs.values() for value, r in p.recipes.items()}
        assert sum(held.values()) <= packed_weights.MOST_COPIES * net.parameters.size
        seen |= held
    assert sum(seen.values()) > packed_weights.MOST_COPIES * net.parameters.size


def test_weights_that_are_held_are_packed_again_only_when_they_change(monkeypatch):
    net = build(chain(2), netrun.TEST)
    held = [blob.data for blobs in net.params.values() for blob in blobs]
    first = net.forward()["c2"].copy()
    bound, bind = [], net.executor.backend.bind
    monkeypatch.setattr(net.executor.backend, "bind", lambda nodes, arrays: bound.extend(nodes) or bind(nodes, arrays))
    net.forward()
    assert not bound
    held[-1] += 1
    assert_close(net.forward(), {"c2": first + 1})


def test_recurrent_states_of_old_batch_sizes_are_dropped(monkeypatch):
    for limit in "MOST_STATES", "MOST_PROGRAMS", "MOST_NODES":
        monkeypatch.setattr(programs, limit, 3)
    net = build(
        source("x", 1, 1, 2) + source("c", 1, 1) + layer("LSTM", "x c", "h", "recurrent_param { num_output: 2 }")
    )
    each = len(net.parameters.states)
    for size in range(1, 12):
        net.blobs["x"].reshape(1, size, 2), net.blobs["c"].reshape(1, size)
        net.forward()
    assert 0 < len(net.parameters.states) <= 3 * each


def test_a_report_names_its_batchs_records_after_later_passes():
    project()
    executor = netrun.Net("net.prototxt", netrun.TRAIN).executor
    reports = [executor.forward(executor.all_layers) for _ in range(3)]
    [names] = reports[1].records()
    assert [f"{number:08}" in name for number, name in enumerate(names, 4)] == [True] * 4
