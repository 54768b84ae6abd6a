"""Random nets that cut and join channels, whose images lie within one another or are stored in bfloat16.

NETRUN_TEST_SEEDS=500 runs that many nets.
"""

import os

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import CpuBackend
from netrun.plan import ops
from tests.backends.cpu.test_bounds import Fenced
from tests.helpers import Poisoned, assert_close, build, conv, exact, in_place, layer, norm, pool, run, source

SEEDS = range(int(os.environ.get("NETRUN_TEST_SEEDS", "16")))


def branching_net(seed, after=lambda blob: in_place("ReLU", blob), norms=True):
    """Every blob has the same height and width. The text comes with the names of the blobs."""
    random = np.random.default_rng(seed)
    text = source("x", *(int(random.choice(sizes)) for sizes in ([1, 2], [4], [1, 5, 9], [1, 8, 11])))
    text, channels = text + conv("x", "first", 36, "kernel_size: 1") + after("first"), {"first": 36}
    for index in range(12):
        x, y = str(random.choice([*channels][-3:])), f"b{index}"
        count, kind = channels[x], random.choice(["conv"] * 3 + ["join", "join", "cut", "group", "pool", "sum", "norm"])
        if kind == "conv":
            count = int(random.choice([7, 16, 18, 32, 40]))
            options = random.choice(["kernel_size: 1", "kernel_size: 3 pad: 1", "kernel_size: 3 pad: 2 dilation: 2"])
            text += conv(x, y, count, options) + after(y)
        elif kind == "join":
            others = random.choice([*channels][-4:], random.integers(1, 3))
            count += sum(channels[other] for other in others)
            text += layer("Concat", " ".join([x, *others]), y)
        elif kind == "cut" and count > 1:
            channels[f"{y}_rest"] = point = int(random.choice([count // 2, random.integers(1, count)]))
            text, count = (
                text + layer("Slice", x, f"{y}_rest {y}", f"slice_param {{ slice_point: {point} }}", y),
                count - point,
            )
        elif kind == "group":
            width, side = random.choice([width for width in (1, 2, 4, 8) if count % width == 0]), random.choice([3, 5])
            text += conv(x, y, count, f"kernel_size: {side} pad: {side // 2} group: {count // width}") + after(y)
        elif kind == "sum":
            text += conv(x, f"{y}_term", count, "kernel_size: 1") + layer("Eltwise", f"{y}_term {x}", y) + after(y)
        elif kind == "norm" and norms:
            text += layer("BatchNorm", x, y, "batch_norm_param { eps: 0.5 }") + after(y)
        elif count % 2 == 0 and random.random() < 0.5:
            text += layer("ShuffleChannel", x, y, "shuffle_channel_param { group: 2 }")
        else:
            text += pool(x, y, "kernel_size: 3 pad: 1")
        channels[y] = count
    unread = [name for name in channels if f'bottom: "{name}"' not in text.replace(after(name), "")]
    return text + "".join(conv(name, f"{name}_out", 3, "kernel_size: 1") for name in unread), [*channels]


def plan_of(net):
    return net.executor.programs()[0].plan


@pytest.mark.parametrize("seed", SEEDS)
def test_training(seed):
    text, blobs = branching_net(seed)
    text = "force_backward: true\n" + text
    net = build(text, backend=Poisoned(1 + seed % 3), keep=blobs[::5] * (seed % 2))
    reference = build(text, backend=exact())
    for inputs in range(2):
        assert_close(run(net, inputs), run(reference, inputs), floor=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_inference_as_sizes_change(seed):
    text, blobs = branching_net(seed)
    nets = [build(text, netrun.TEST, backend=backend) for backend in (Poisoned(), exact())]
    for height in range(3, 9):
        x = np.random.default_rng(height).standard_normal((1, 4, height, 12 - height))
        for net in nets:
            net.blobs["x"].reshape(*x.shape)
        assert_close(*(net.forward(blobs[::5] * (seed % 2), x=x) for net in nets))


@pytest.mark.parametrize("seed", SEEDS)
def test_blobs_in_bfloat16_hold_small_whole_numbers_exactly(seed):
    text, _ = branching_net(seed, lambda blob: in_place("ReLU6", blob), norms=False)
    results = []
    for backend in Fenced(seed, "bfloat16") if seed % 2 else CpuBackend(2, "bfloat16"), exact():
        net, random = build(text, netrun.TEST, backend=backend, keep=()), np.random.default_rng(seed)
        for blob in net.blobs["x"], *(blob for owned in net.params.values() for blob in owned):
            share = min(0.5, 3 * blob.shape[0] / blob.count) if blob is not net.blobs["x"] else 0.8
            blob.data[...] = random.choice([-1, 1, 2], blob.shape) * (random.random(blob.shape) < share)
        results.append(net.forward())
    assert_close(*results, floor=1e-4)


def test_inference_in_bfloat16_stores_all_but_the_visible_blobs_so():
    text = (
        source("x", 1, 32, 6, 6) + conv("x", "a", 32, "kernel_size: 1") + conv("a", "b", 32, "kernel_size: 3 group: 32")
    )
    text += pool("b", "c") + conv("c", "d", 32, "kernel_size: 1") + conv("d", "y", 4, "kernel_size: 1")
    net = build(text, netrun.TEST, backend=CpuBackend(1, "bfloat16"), keep=["d"])
    plan = plan_of(net)
    assert [plan.storage[node.output].dtype for node in plan.forward] == [None, *["bfloat16"] * 3, None, None]
    net.params["b"][1].data[0] = np.inf
    net.forward()
    assert "'b'" in net.executor.first_not_finite()


INCEPTION = (
    ("force_backward: true\n" + source("x", 2, 4, 6, 6))
    + (conv("x", "a", 16, "kernel_size: 1") + in_place("ReLU", "a"))
    + (conv("x", "b", 20, "kernel_size: 3 pad: 1") + in_place("ReLU", "b"))
    + (layer("Concat", "a b", "joined") + conv("joined", "y", 3))
)


def test_branches_and_their_gradients_lie_within_their_concat():
    net = build(INCEPTION, keep=())
    assert_close(run(net), run(build(INCEPTION, backend=exact())))
    plan = plan_of(net)
    assert sorted(part.start for part in plan.parts.values()) == [0, 0, 16, 16]
    assert not any(node.epilogue for node in plan.backward if isinstance(node.op, ops.Slice))


def test_a_dense_block_grows_in_one_image():
    text = source("x", 2, 4, 6, 6) + conv("x", "all0", 16, "kernel_size: 1")
    for i in range(3):
        text += layer("Scale", f"all{i}", f"n{i}") + norm(f"n{i}") + conv(f"n{i}", f"new{i}", 8, "kernel_size: 1")
        text += layer("Concat", f"all{i} new{i}", f"all{i + 1}")
    net = build(text + conv("all3", "y", 2), keep=())
    wholes = [part.whole.shape for value, part in plan_of(net).parts.items() if part.start == 0 and value.shape[1] > 8]
    assert wholes.count((2, 40, 6, 6)) >= 3


def test_an_edit_of_a_concat_between_the_passes_leaves_its_inputs_alone():
    gradients = []
    for backend in Poisoned(), exact():
        net = build(INCEPTION, backend=backend, keep=["joined"])
        net.forward(x=np.random.default_rng(0).standard_normal((2, 4, 6, 6)))
        net.blobs["joined"].data[...] = 1
        gradients.append(net.backward(y=np.ones(net.blobs["y"].shape)))
    assert_close(*gradients)
