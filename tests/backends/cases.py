"""Awkward cases for the tuned backends. A layer reads the blob x."""

import numpy as np

from tests.helpers import RANDOM, conv, dense, in_place, layer, norm, pool, source

SHAPES = [(1, 1, 1, 1), (2, 3, 5, 7), (3, 17, 4, 3), (1, 67, 9, 2), (5, 130, 13, 11)]
LAYERS = {
    "relu": layer("ReLU", "x", "y"),
    "leaky": layer("ReLU", "x", "y", "relu_param { negative_slope: -0.3 }"),
    "sigmoid": layer("Sigmoid", "x", "y"),
    "tanh": layer("TanH", "x", "y"),
    "dropout": layer("Dropout", "x", "y", "dropout_param { dropout_ratio: 0.3 }"),
    "sum": layer("TanH", "x", "a") + layer("Eltwise", "x a x", "y", "eltwise_param { coeff: [1, -2, 0.5] }"),
    "product": layer("TanH", "x", "a") + layer("Eltwise", "x a x", "y", "eltwise_param { operation: PROD }"),
    "batch norm": layer("TanH", "x", "y") + norm("y") + in_place("ReLU", "y"),
    "batch norm without a ReLU": layer("TanH", "x", "y") + norm("y"),
    "stored norm": layer("BatchNorm", "x", "y", "batch_norm_param { use_global_stats: true eps: 0.3 }"),
    "lrn": layer("LRN", "x", "y"),
    "wide lrn": layer("LRN", "x", "y", "lrn_param { local_size: 39 beta: 0.6 k: 2 alpha: 3 }"),
    "max pool": pool("x", "y", "kernel_size: 3 stride: 2 pad: 1"),
    "dense max pool": pool("x", "y", "kernel_h: 3 kernel_w: 2 pad_h: 2 pad_w: 1"),
    "average pool": pool("x", "y", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "global pool": pool("x", "y", "pool: AVE global_pooling: true"),
    "inner product": dense("x", "y", 37) + in_place("ReLU", "y"),
    "transposed product": dense("x", "y", 83, "transpose: true axis: 2"),
    "loss": source("label", 1)
    + dense("x", "a", 21, "axis: 0")
    + layer("SoftmaxWithLoss", "a label", "y", "softmax_param { axis: 0 }"),
    **{kind.lower(): layer(kind, "x", "y") for kind in ("AbsVal", "BNLL", "ELU", "Exp", "Swish", "PReLU", "Flatten")},
    "clip": layer("Clip", "x", "y", "clip_param { min: -0.5 max: 0.75 }"),
    "threshold": layer("Threshold", "x", "y", "threshold_param { threshold: 0.25 }"),
    "log": layer("Log", "x", "y", "log_param { base: 2 scale: 0.5 shift: 4 }"),
    **{
        f"power {p}": layer("Power", "x", "y", f"power_param {{ power: {p} scale: -0.5 shift: {s} }}")
        for p, s in [(3, 0), (2, 1), (-1, 4), (0.3, 4)]
    },
    "scale of the last axes": layer(
        "Scale", "x", "y", 'scale_param { axis: 2 num_axes: 2 bias_term: true filler { type: "gaussian" } }'
    ),
    "scale of each image's channels": pool("x", "a", "pool: AVE global_pooling: true")
    + layer("Flatten", "a", "b")
    + layer("Scale", "x b", "y", "scale_param { axis: 0 }"),
    "euclidean loss": layer("TanH", "x", "a") + layer("EuclideanLoss", "x a", "y"),
    "im2col": layer("Im2col", "x", "y", "convolution_param { kernel_size: [3, 2] stride: 2 pad: 1 }"),
    "tile": layer("Tile", "x", "y", "tile_param { axis: 2 tiles: 3 }"),
    "many tiles": layer("Tile", "x", "y", "tile_param { axis: 3 tiles: 19 }"),
    "lstm": dense("x", "a", 5, "axis: 2")
    + layer("Reduction", "x", "r", "reduction_param { axis: 2 }")
    + layer("Threshold", "r", "cont")
    + layer("LSTM", "a cont", "y", f"recurrent_param {{ num_output: 19 {RANDOM} }}"),
    "mvn": layer("MVN", "x", "y", "mvn_param { normalize_variance: false }"),
    "inner loss": layer("TanH", "x", "a", "loss_weight: 0.3") + layer("Sigmoid", "a", "y"),
    **{f"softmax {axis}": layer("Softmax", "x", "y", f"softmax_param {{ axis: {axis} }}") for axis in (0, 1, 3)},
    **{
        f"concat {axis}": layer("TanH", "x", "a") + layer("Concat", "x a", "y", f"concat_param {{ axis: {axis} }}")
        for axis in range(4)
    },
}
LARGE_WINDOWS = {
    "global max pool": pool("x", "y", "global_pooling: true"),
    "wide max pool": pool("x", "y", "kernel_h: 17 kernel_w: 19 stride_h: 2 stride_w: 1 pad_h: 9 pad_w: 10"),
    "wide average pool": pool("x", "y", "pool: AVE kernel_size: 18 stride: 3 pad: 10"),
}


def random_depthwise(seed):
    """With a 3 x 3 filter, after a ReLU that has another reader, so that its input gradient has an epilogue."""
    random = np.random.default_rng(seed)
    images, channels, pads = (
        int(random.integers(1, 4)),
        int(random.choice([2, 7, 16, 19, 40])),
        random.integers(4, size=2),
    )
    sides = [int(random.integers(max(3 - 2 * pad, 1), 14)) for pad in pads]
    options = f"kernel_size: 3 stride: {1 + seed % 2} pad_h: {pads[0]} pad_w: {pads[1]} group: {channels}"
    text = source("in", images, channels, *sides) + layer("ReLU", "in", "x") + layer("TanH", "x", "z")
    return text + conv("x", "y", channels, options)


def random_convolution(seed):
    random = np.random.default_rng(seed)
    groups = random.choice([1, 1, 2, 3])
    inputs, outputs = groups * random.choice([1, 3, 16, 21, 50, 70], 2)
    if seed % 8 == 0:
        groups = outputs = inputs = inputs + 1
    kernel, stride, dilation, pad = (random.integers(low, high, 2) for low, high in [(1, 5), (1, 4), (1, 3), (0, 4)])
    sides = np.maximum((kernel - 1) * dilation + 1 - 2 * pad, 1) + random.integers(0, 12, 2)
    options = (
        f"kernel_size: {kernel.tolist()} stride: {stride.tolist()} dilation: {dilation.tolist()} pad: {pad.tolist()}"
    )
    text = source("x", int(random.integers(1, 5)), int(inputs), *sides.tolist())
    return text + conv("x", "y", outputs, f"{options} group: {groups}")


def after_pooling(text):
    """The same layers, on data that is channels-last already."""
    return pool("in", "x", "pool: AVE kernel_size: 1") + text
