"""Layers of the forks for faces, text, video and segmentation, each with its formula written in PyTorch.

A formula takes the inputs and then the blobs. Where the fork's gradient is no derivative, the formula has its rule.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tests.helpers import RANDOM, layer, source

try:
    import torch
    import torch.nn.functional as F
except ImportError:
    torch = F = None


class Case(NamedTuple):
    text: str
    formula: Callable


def case(kind, options, formula, **shapes):
    sources = "".join(source(name, *shape) for name, shape in shapes.items())
    return Case(sources + layer(kind, " ".join(shapes), "y", options), formula)


def as_if_stored(weights):
    return F.normalize(weights).detach() + weights - weights.detach()


def with_own(scores, label, change):
    places = label.long()[:, None]
    return scores.scatter(1, places, change(scores.gather(1, places)))


def sphereface(m, mix):
    def formula(x, label, weights):
        weights = as_if_stored(weights)
        own, length = weights[label.long()].detach(), x.detach().norm(dim=1, keepdim=True)
        cosine = ((x.detach() * own).sum(1, keepdim=True) / length).requires_grad_()
        turns = (m * cosine.acos() / math.pi).floor().detach()
        psi = (-1) ** turns * (m * cosine.acos()).cos() - 2 * turns
        [of_own] = torch.autograd.grad(psi.sum(), cosine)
        of_x = ((psi - cosine * of_own) / length).detach()
        pull = (x * ((of_own * own + of_x * x.detach()) / of_own.hypot(of_x))).sum(1, keepdim=True)
        angled = (length * psi).detach() + pull - pull.detach()
        return with_own(x @ weights.T, label, lambda z: z + (angled - (x * own).sum(1, keepdim=True)) / (1 + mix))

    return formula


def arcface(c):
    return torch.where(c.acos() + 0.9 < math.pi, (c.acos() + 0.9).cos(), c - 0.9 * math.sin(0.9))


def lstm(x, cont, of_x, of_h, bias, limit=math.inf):
    h = c = x.new_zeros(x.shape[1], of_h.shape[1])
    outputs = []
    for row, flags in zip(x, cont.detach()[..., None], strict=True):
        gates = row @ of_x.T + (flags * h) @ of_h.T + bias
        gates.register_hook(lambda gradient: gradient.clamp(-limit, limit))
        i, f, o, g = gates.chunk(4, 1)
        c = flags * f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    return torch.stack(outputs)


def ctc(blank):
    def formula(x, label):
        texts = [row[row != blank].long() for row in label]
        lengths = [len(x)] * len(texts), list(map(len, texts))
        total = F.ctc_loss(x.log_softmax(2), torch.cat(texts), *lengths, blank, "sum", zero_infinity=True)
        return total + (total / len(texts) - total).detach()

    return formula


def balanced(x, label):
    ones, zeros = ((label == n).sum((1, 2), keepdim=True).double() for n in (1, 0))
    weights = ((label == 1) * zeros + 1.5 * (label == 0) * ones) / (ones + zeros)
    return F.binary_cross_entropy_with_logits(x, label.detach().clamp(max=1), weights, reduction="sum") / len(x)


def focal(x, label):
    losses = F.cross_entropy(x, label.long(), reduction="none", ignore_index=3)
    return (0.25 * (1 - (-losses).exp() * (label != 3)) ** 1.5 * losses).sum() / (label != 3).sum()


def darknet_reorg(x, reverse):
    """The fork's index arithmetic, for a stride of 2."""
    _, channels, height, width = x.shape
    k, j, i = torch.meshgrid(*map(torch.arange, x.shape[1:]), indexing="ij")
    few = channels // 4
    places = (2 * i + k // few % 2 + 2 * width * (2 * j + k // few // 2 + 2 * height * (k % few))).ravel()
    if reverse:
        return x.flatten(1)[:, places.argsort()].reshape(-1, few, 2 * height, 2 * width)
    return x.flatten(1)[:, places].reshape(-1, 4 * channels, height // 2, width // 2)


def unpooling(options, sides):
    pooling = layer("Pooling", "x", "p mask", "pooling_param { kernel_size: 2 stride: 2 }", "p")
    text = source("x", 2, 3, *sides) + pooling + layer("Unpooling", "p mask", "y", f"unpooling_param {{ {options} }}")
    return Case(text, lambda x: F.max_unpool2d(*F.max_pool2d_with_indices(x, 2, ceil_mode=True), 2, 2, 0, sides))


IMAGE, VIDEO = (2, 8, 4, 6), (2, 3, 5, 7, 6)
MARGIN = 'num_output: 4 weight_filler { type: "gaussian" } base: 3 gamma: 0.5 lambda_min: 0.1'
CASES = {
    "hole": case(
        "Convolution",
        f"convolution_param {{ num_output: 2 kernel_size: 3 pad: 2 hole: 2 {RANDOM} }}",
        lambda x, w, b: F.conv2d(x, w, b, 1, 2, 2),
        x=IMAGE,
    ),
    "c3d convolution": case(
        "Convolution3D",
        f"convolution3d_param {{ num_output: 2 kernel_size: 3 kernel_depth: 2 stride: 2 temporal_pad: 1 {RANDOM} }}",
        lambda x, w, b: F.conv3d(x, w, b.ravel(), (1, 2, 2), (1, 0, 0)),
        x=VIDEO,
    ),
    "nd convolution": case(
        "NdConvolution",
        f"convolution_param {{ num_output: 2 kernel_shape {{ dim: [3, 1, 2] }} pad_shape {{ dim: 1 }} {RANDOM} }}",
        lambda x, w, b: F.conv3d(x, w, b, 1, 1),
        x=VIDEO,
    ),
    "c3d pooling": case(
        "Pooling3D",
        "pooling3d_param { kernel_size: 2 stride: 2 kernel_depth: 1 }",
        lambda x: F.max_pool3d(x, (1, 2, 2), ceil_mode=True),
        x=VIDEO,
    ),
    "p3d pooling": case(
        "Pooling3D",
        "pooling3d_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 kernel_l: 2 stride_l: 2 }",
        lambda x: F.avg_pool3d(x, (2, 3, 3), 2, (0, 1, 1), ceil_mode=True),
        x=VIDEO,
    ),
    "nd pooling": case(
        "NdPooling",
        "pooling_param { kernel_shape { dim: [2, 3, 2] } stride_shape { dim: [2, 1, 2] } }",
        lambda x: F.max_pool3d(x, (2, 3, 2), (2, 1, 2), ceil_mode=True),
        x=VIDEO,
    ),
    "pooling with lists": case(
        "PoolingND",
        "pooling_nd_param { kernel_size: [3, 2, 2] stride: 2 stride: 1 stride: 2 pad: 1 }",
        lambda x: F.max_pool3d(x, (3, 2, 2), (2, 1, 2), 1, ceil_mode=True),
        x=VIDEO,
    ),
    "global pooling of five axes": case(
        "Pooling", "pooling_param { pool: AVE global_pooling: true }", lambda x: x.mean((2, 3, 4), True), x=VIDEO
    ),
    "gather": case("Gather", "", lambda x: x, x=IMAGE),
    "flip": case("Flip", "", lambda x: x.flip(3), x=IMAGE),
    "flip both": case("Flip", "flip_param { flip_height: true }", lambda x: x.flip(2, 3), x=IMAGE),
    "reverse": case("Reverse", "", lambda x: x.flip(0), x=(5, 2, 3)),
    "transpose": case("Transpose", "transpose_param { dim: [3, 2, 0, 1] }", lambda x: x.permute(3, 2, 0, 1), x=IMAGE),
    "reorg": case("Reorg", "reorg_param { stride: 2 }", lambda x: darknet_reorg(x, False), x=IMAGE),
    "reorg back": case("Reorg", "reorg_param { stride: 2 reverse: true }", lambda x: darknet_reorg(x, True), x=IMAGE),
    "padding": case("Padding", "padding_param { pad_beg: 2 pad_end: -1 }", lambda x: F.pad(x, (2, -1) * 2), x=IMAGE),
    "deconvnet's unpooling": unpooling("unpool: MAX kernel_size: 2 stride: 2 unpool_size: 5", (5, 5)),
    "fusenet's unpooling": unpooling("output_h: 5 output_w: 6", (5, 6)),
    "unpooling by a scale": unpooling("scale: 2", (4, 6)),
    "unit length": case("Normalize", "normalize_param {}", lambda x: F.normalize(x)[..., None, None], x=(3, 9)),
    "unit sum": case("Normalize", 'normalize_param { normalize_type: "L1" }', lambda x: F.normalize(x, 1), x=IMAGE),
    "unit weights": case(
        "InnerProduct",
        'inner_product_param { num_output: 3 normalize: true weight_filler { type: "gaussian" } }',
        lambda x, w, b: x.flatten(1) @ as_if_stored(w).T + b,
        x=IMAGE,
    ),
    "given weights": case(
        "InnerProduct", "inner_product_param { bias_term: false }", lambda x, w: x @ w[..., 0].T, x=(3, 5), w=(4, 5, 1)
    ),
    "sphereface 1": case(
        "MarginInnerProduct",
        f"margin_inner_product_param {{ {MARGIN} }}",
        lambda x, label, w: x @ as_if_stored(w).T,
        x=(6, 3),
        label=(6,),
    ),
    **{
        f"sphereface {m}": case(
            "MarginInnerProduct",
            f"margin_inner_product_param {{ {MARGIN} type: {name} }}",
            sphereface(m, 2),
            x=(40, 3),
            label=(40,),
        )
        for m, name in enumerate(("DOUBLE", "TRIPLE", "QUADRUPLE"), 2)
    },
    "am-softmax": case(
        "LabelSpecificAdd",
        "label_specific_add_param { bias: -0.25 }",
        lambda x, label: with_own(x, label, lambda z: z - 0.25 * (z > 0.25)),
        x=(20, 4),
        label=(20,),
    ),
    "arcface": case(
        "CosinAddm", "cosin_add_m_param { m: 0.9 }", lambda x, y: with_own(x, y, arcface), x=(20, 4), label=(20,)
    ),
    "lstm of steps and streams": case(
        "Lstm",
        f"lstm_param {{ num_output: 3 clipping_threshold: 0.125 {RANDOM} }}",
        lambda x, *blobs: lstm(x, x.new_ones(4, 2), *blobs, 0.125),
        x=(4, 2, 5),
    ),
    "lstm of rows": case(
        "Lstm",
        f"lstm_param {{ num_output: 3 batch_size: 2 {RANDOM} }}",
        lambda x, cont, *blobs: lstm(x.view(4, 2, 5), cont.view(4, 2), *blobs).flatten(0, 1),
        x=(8, 5, 1, 1),
        cont=(8,),
    ),
    "warp-ctc": case("WarpCTCLoss", "", ctc(0), x=(9, 6, 4), label=(6, 5)),
    "ctc with texts that are too long": case(
        "CtcLoss", "ctc_loss_param { blank_label: 3 alphabet_size: 4 time_step: 4 }", ctc(3), x=(4, 9, 4), label=(9, 5)
    ),
    "focal": case(
        "FocalLoss", "focal_loss_param { gamma: 1.5 } loss_param { ignore_label: 3 }", focal, x=(2, 4, 5), label=(2, 5)
    ),
    "balanced": case(
        "BalancedSigmoidLoss", "loss_param { negative_weight: 1.5 }", balanced, x=(2, 5, 6), label=(2, 5, 6)
    ),
}


def drawn_inputs(net, random):
    """Labels below 4, flags, and values that can be cosines."""
    choices = {"label": lambda shape: random.integers(0, 4, shape), "cont": lambda shape: random.integers(0, 2, shape)}
    draws = {name: choices.get(name, lambda shape: random.uniform(-1, 1, shape)) for name in net.inputs}
    return {name: draw(net.blobs[name].shape).astype("f") for name, draw in draws.items()}
