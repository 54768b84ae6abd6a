"""Layers that only combine ops are exported with no rule of their own, and keep their inputs' sizes free."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from netrun.convert.site import LAYER_RULES
from netrun.convert.traced_sizes import TracedSize, recomputed
from netrun.layer_types import LayerType
from netrun.layer_types.pooling import pooling_windows
from netrun.plan import ops
from netrun.plan.graph import Value
from tests.convert.runners import FORMATS, assert_same, convert, drawn, execute, forward, saved
from tests.helpers import conv, layer, source

FREE = ["batch", 4, "height", "width"]


def max_feature_map(net, x):
    half = x.shape[1] // 2
    return net.apply(ops.Maximum(), *(net.apply(ops.Slice(1, start, start + half), x) for start in (0, half)))


def l2_pooling(net, x):
    windows = pooling_windows(x.shape[2:], (3, 3), (2, 2), (0, 0))
    return net.apply(ops.Power(1, 0, 0.5), net.apply(ops.AveragePool(windows), net.apply(ops.Product(), x, x)))


def mixed_pooling(net, x):
    windows = pooling_windows(x.shape[2:], (3, 2), (2, 2), (1, 0), round_up=False)
    return net.apply(ops.Sum((0.5, 0.5)), net.apply(ops.MaxPool(windows), x), net.apply(ops.AveragePool(windows), x))


def pixel_shuffle(net, x):
    count, channels, height, width = x.shape
    blocks = net.apply(ops.Copy(), x, shape=(count, channels // 4, 2, 2, height, width))
    moved = net.apply(ops.Transpose((0, 1, 4, 2, 5, 3)), blocks)
    return net.apply(ops.Copy(), moved, shape=(count, channels // 4, 2 * height, 2 * width))


def centre(net, x):
    for axis in 2, 3:
        x = net.apply(ops.Slice(axis, x.shape[axis] // 4, x.shape[axis] - x.shape[axis] // 3), x)
    return x


def gated(net, x):
    means = net.apply(ops.Reduce((2, 3), mean=True), x)
    gains = net.apply(ops.Linear(1), means, net.parameter((4, 4)), net.parameter((4,)))
    return net.apply(ops.Scale(0), x, net.apply(ops.Sigmoid(), gains))


def attention_to_columns(net, x):
    return net.apply(ops.Scale(0), x, net.apply(ops.Reduce((0, 2), mean=True, keep=True), x, x))


def computed_filters(net, x):
    windows = ops.Windows(x.shape[2:], x.shape[2:], (3, 3), (1, 1), (1, 1), (1, 1))
    filters = net.apply(ops.TanH(), net.parameter((4, 4, 3, 3)))
    y = net.apply(ops.Convolution(windows, 1), x, filters, net.parameter((4,)))
    return net.apply(ops.Rectify(), y, net.apply(ops.Sigmoid(), net.parameter((4,))))


def computed_matrix(net, x):
    return net.apply(ops.Linear(1), net.apply(ops.Reduce((2, 3)), x), net.apply(ops.Abs(), net.parameter((3, 4))))


def padded(net, x):
    ones = net.apply(ops.Fill(1.0, x.size // 4), shape=(x.shape[0], 1, *x.shape[2:]))
    return net.apply(ops.Concat(1), x, ones)


def given_sizes(net, x):
    count, channels, height, width = x.shape
    sums = net.apply(ops.ProductSum((1, count * channels, height * width)), x, None, shape=(count, channels))
    mixed = net.apply(ops.MatrixProduct(count, 4, 4, transposed_b=True), sums, net.parameter((4, 4)), None)
    y = net.apply(ops.BroadcastScale((1, count * channels, height * width)), x, mixed, None)
    return net.apply(ops.Tile((count, 2, x.size // count)), y, shape=(count, 8, height, width))


def own_moments(net, x):
    net.emit(ops.Moments(), [x], mean := Value((4,)), variance := Value((4,)))
    return net.apply(ops.ChannelAffine(), x, None, None, variance, mean)


def over_the_height(net, x):
    return net.apply(ops.Sum((1 / x.shape[2],)), x)


def numbered_columns(net, x):
    return net.apply(ops.Scale(3), x, net.constant(np.arange(x.shape[3])))


def untraceable(net, x):
    return net.apply(ops.Slice(2, 0, int(x.shape[2] * 0.5) + x.shape[3] // 4), x)


@pytest.mark.parametrize(
    ("emit", "sizes"),
    [
        (max_feature_map, FREE),
        (l2_pooling, FREE),
        (mixed_pooling, FREE),
        (pixel_shuffle, FREE),
        (centre, FREE),
        (gated, FREE),
        (attention_to_columns, FREE),
        (computed_filters, FREE),
        (computed_matrix, FREE),
        (padded, FREE),
        (given_sizes, FREE),
        (own_moments, FREE),
        (over_the_height, ["batch", 4, 9, "width"]),
        (numbered_columns, ["batch", 4, "height", 8]),
        (untraceable, ["batch", 4, 9, "width"]),
    ],
)
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_layer_of_ops_exports_unaided(emit, sizes, suffix, monkeypatch):
    monkeypatch.setitem(LayerType.types, "Own", type("Own", (LayerType,), {"emit": staticmethod(emit)}, abstract=True))
    net = saved(source("x", 1, 4, 9, 8) + conv("x", "c", 4, "kernel_size: 1") + layer("Own", "c", "y"))
    result = convert("net.prototxt net.caffemodel", f"model.{suffix}")
    assert result.notes[0] == f"The input 'x' is {' x '.join(map(str, sizes))}"
    for other in (3, 4, 6, 11), (2, 4, 13, 10):
        x = drawn(*(size if isinstance(size, int) else n for size, n in zip(sizes, other, strict=True)))
        assert_same(execute(f"model.{suffix}", {"x": x}, ["y"]), forward(net, {"x": x}))


def test_few_layers_have_rules_of_their_own():
    recurrent, detecting = {"LSTM", "Lstm", "PeepholeLSTM", "RNN"}, {"DetectionOutput", "PriorBox", "ROIPooling"}
    assert LAYER_RULES.keys() == recurrent | detecting | {
        "Dropout",
        "Proposal",
        "PSROIPooling",
        "Yolov3DetectionOutput",
    }


@pytest.mark.parametrize(
    ("text", "operators"),
    [
        (layer("ReLU6", "x", "y"), ["Clip"]),
        (layer("Flatten", "x", "y"), ["Flatten"]),
        (layer("Pooling", "x", "y", "pooling_param { pool: AVE global_pooling: true }"), ["GlobalAveragePool"]),
        (layer("Deconvolution", "x", "y", "convolution_param { num_output: 2 kernel_size: 2 }"), ["ConvTranspose"]),
        (layer("Upsample", "x", "y", "upsample_param { scale: 2 }"), ["Resize"]),
        (layer("Reshape", "x", "y", "reshape_param { shape { dim: [0, -1, 2] } }"), ["Reshape"]),
        (layer("Slice", "x", "a b"), ["Slice", "Slice"]),
        (layer("Crop", "x x", "y"), ["Slice"]),
    ],
)
def test_a_common_layer_is_one_operator(text, operators):
    Path("net.prototxt").write_text(source("x", 1, 4, 9, 8) + text)
    convert("net.prototxt", "model.onnx", random_weights=True)
    assert [node.op_type for node in onnx.load("model.onnx").graph.node] == operators


@pytest.mark.parametrize("seed", range(20))
def test_traced_arithmetic_repeats_on_other_sizes(seed):
    def formula(height, width):
        choose, sizes = random.Random(seed), [height, width]
        for _ in range(6):
            a, b, n = choose.choice(sizes), choose.choice(sizes), choose.randint(1, 3)
            sizes.append(choose.choice([a + b, a * b, n * a, a // n + 1, (a + b) // a, n + a - 1, 99 // a + 1]))
        return sum(sizes)

    height, width = TracedSize(1), TracedSize(7)
    traced = formula(height, width)
    assert traced == formula(1, 7)
    assert recomputed(traced, {id(height): 0, id(width): 1}, (12, 5).__getitem__) == formula(12, 5)
