import itertools

import numpy as np
import pytest

import netrun
from netrun.plan import memory, ops
from netrun.plan.graph import Node, Value, read_by, written_by
from tests.helpers import Poisoned, assert_close, build, conv, dense, exact, in_place, layer, norm, pool, run, source
from tests.plan.nets import random_net

BLOCK = (
    source("x", 2, 4, 6, 6)
    + (conv("x", "a", 4, "kernel_size: 1") + in_place("ReLU", "a"))
    + (conv("a", "b", 4, "kernel_size: 1") + norm("b"))
    + (layer("Eltwise", "a b", "c") + in_place("ReLU", "c"))
    + (dense("c", "scores", 2) + source("label", 2) + layer("SoftmaxWithLoss", "scores label", "loss"))
)


def kinds(nodes):
    return [type(node.op).__name__ for node in nodes]


@pytest.mark.parametrize("seed", range(40))
def test_planning_never_changes_a_result(seed):
    text = random_net(seed)
    want = run(build(text, backend=exact()))
    for keep in None, (), ["b2", "b5"]:
        assert_close(run(build(text, backend=Poisoned(), keep=keep)), want, floor=2e-5)


@pytest.mark.parametrize("seed", range(20))
def test_passes_in_pieces_equal_whole_ones(seed):
    text, random = random_net(seed), np.random.default_rng(seed)
    whole, pieces = build(text), build(text)
    names = pieces._layer_names

    def stretches():
        cuts = [0, *sorted(random.choice(range(1, len(names)), random.integers(3), replace=False)), len(names)]
        return [(names[start], names[stop - 1]) for start, stop in itertools.pairwise(cuts)]

    def forward():
        for first, last in stretches():
            pieces.executor.moment = 0, 0
            netrun.Net.forward(pieces, start=first, end=last)

    def backward():
        for first, last in reversed(stretches()):
            netrun.Net.backward(pieces, start=last, end=first)

    pieces.forward, pieces.backward = forward, backward
    assert_close(run(pieces), run(whole), floor=2e-5)


def test_a_residual_block_is_fused_in_both_passes():
    plan = build(BLOCK, keep=()).executor.programs()[0].plan
    assert not {"ReLU", "ReLUGradient", "Sum"} & set(kinds(plan.forward[:-1]))  # the last adds up the losses
    assert kinds(plan.forward).count("ChannelAffine") == 1
    assert not {"ReLUGradient", "Sum"} & set(kinds(plan.backward))


def test_layouts_change_only_at_the_ends():
    plan = build(BLOCK).executor.programs()[0].plan
    assert kinds(plan.forward).count("Reorder") == 2
    assert kinds(plan.backward).count("ConvolutionInputGradient") == 1  # none for the data


def test_keep_reuses_memory():
    chain = source("b0", 4, 16, 32, 32) + "".join(layer("TanH", f"b{i}", f"b{i + 1}") for i in range(20))
    every = list(build(chain, netrun.TEST).blobs)
    full, lean = (build(chain, netrun.TEST, keep=keep).executor.programs()[0].plan.size for keep in (every, ()))
    assert lean < full / 5


@pytest.mark.parametrize("seed", range(20))
def test_live_values_never_overlap(seed):
    random = np.random.default_rng(seed)
    values = [Value((int(size),)) for size in random.integers(0, 3000, 60)]
    nodes = [
        Node(ops.Copy(), tuple(values[j] for j in random.integers(max(0, i - 9), i, 2)), (values[i],))
        for i in range(1, 60)
    ]
    offsets, size = memory.place(nodes, values[:1], (), {}, lambda value: value.size, seed % 3 * 1500)
    last = {value: i for i, node in enumerate(nodes, 1) for value in (node.output, *node.inputs)}
    for (_, first), (born, second) in itertools.combinations(enumerate(values), 2):
        if last[first] >= born and first.size and second.size:
            assert offsets[first] + first.size <= offsets[second] or offsets[second] + second.size <= offsets[first]
    assert all(offsets[value] % memory.ALIGNMENT == 0 and offsets[value] + value.size <= size for value in values)


def test_centred_values_share_their_middles():
    values = [Value((size * 512,)) for size in (1, 8, 6, 2, 4, 3)]
    nodes = [Node(ops.Copy(), (x,), (y,)) for x, y in itertools.pairwise(values)]
    offsets, size = memory.place(nodes, (), (), {}, lambda value: value.size, 1 << 20)
    assert [(offsets[value] + value.size // 2) // 512 for value in values] == [3, 10] * 3
    assert size == 14 * 512


def test_a_relu_moves_behind_its_pooling_where_its_blob_is_not_kept():
    text = "force_backward: true\n" + source("x", 2, 3, 9, 9) + conv("x", "a", 4) + in_place("ReLU", "a")
    text += pool("a", "p", "kernel_size: 3 stride: 2") + dense("p", "y", 2)
    net = build(text, keep=())
    assert_close(run(net), run(build(text, backend=exact())))
    plan = net.executor.programs()[0].plan
    assert (2, 4, 7, 7) not in [value.shape for value in written_by(plan.forward) & read_by(plan.backward)]


def test_a_diff_passes_through_an_in_place_scale_after_a_batch_norm_that_is_not_in_place():
    text = "force_backward: true\n" + source("x", 2, 3, 4, 4) + layer("BatchNorm", "x", "a")
    text += in_place("Scale", "a", "scale_param { filler { value: 3 } }") + layer("Power", "a", "y")
    results = run(build(text, backend=exact()))
    np.testing.assert_allclose(results["a.diff"], 3 * results["y.diff"])


def test_a_relu_stays_before_a_pooling_that_nothing_reads():
    text = source("x", 1, 2, 4, 4) + conv("x", "c", 2) + layer("ReLU", "c", "r") + pool("r", "p")
    text += layer("Silence", "p", "", name="silence") + layer("TanH", "r", "y", "loss_weight: 1")
    assert_close(run(build(text, backend=exact(), keep=())), run(build(text, backend=exact())))
