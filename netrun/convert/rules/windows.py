"""Convolution, pooling and resizing."""

from typing import Any

import numpy as np

from netrun.convert.export import Site, exports
from netrun.convert.model import Weight
from netrun.convert.targets.vocabulary import Pool, Term
from netrun.errors import require
from netrun.formats import schema
from netrun.plan import ops
from netrun.plan.graph import Node


@exports("Convolution")
def _convolution(site: Site, *bottoms: Term) -> list[Term]:
    g, op = site.target, site.step.op(ops.Convolution, ops.ConvolutionInputGradient)
    weight, bias, *_ = *site.weights, None
    assert weight
    axis, transposed = bottoms[0].rank - len(op.windows.kernel) - 1, isinstance(op, ops.ConvolutionInputGradient)
    if not op.windows.kernel:
        require(op.groups == 1 and not transposed, "without spatial axes, only a plain Convolution has an equivalent")
        return [g.linear(x, x.rank, weight, bias) for x in bottoms]
    if axis == 1:
        return [g.convolve(x, weight, bias, op.windows, op.groups, transposed) for x in bottoms]
    images = [g.reshape(x, [-1, *x.fix(axis)]) for x in bottoms]
    shape = [*bottoms[0].sizes(0, axis), *site.step.tops[0].shape[axis:]]
    return [g.reshape(g.convolve(x, weight, bias, op.windows, op.groups, transposed), shape) for x in images]


@exports("Im2col")
def _im2col(site: Site, x: Term) -> Term:
    """As a convolution whose filters each pick one tap."""
    windows = site.step.op(ops.Unfold).windows
    require(x.rank == len(windows.kernel) + 2, "only an Im2col with the channels on axis 1 has an equivalent")
    [channels] = x.fix(1, 2)
    picks = np.tile(np.eye(windows.taps, dtype=np.float32), (channels, 1)).reshape(-1, 1, *windows.kernel)
    return site.target.convolve(x, Weight(picks), None, windows, channels)


def _pool(site: Site, windows: ops.Windows, x: Term) -> Pool:
    """Caffe rounds the number of windows up, but drops one that would start beyond the input."""
    w, layer = windows, site.layer
    if layer.type == "SPP":  # its windows are made to fit
        x.fix(2)
    overhang = []
    for side, count, kernel, step, pad, free in zip(
        w.inputs, w.outputs, w.kernel, w.stride, w.pad, x.depends[2:], strict=True
    ):
        rounded_up = layer.type == "Pooling" and layer.rounds_up
        any_size = min(step - 1, kernel - 1 - pad) * rounded_up
        overhang.append(any_size if free else max((count - 1) * step + kernel - side - 2 * pad, 0))
    return Pool(w.kernel, w.stride, w.pad, tuple(overhang))


@exports(ops.MaxPool)
def _max_pool(site: Site, node: Any, x: Term) -> list[Term]:
    return site.target.max_pool(x, _pool(site, node.op.windows, x), places=len(site.step.tops) > 1)


@exports(ops.MaxPoolPositions)
def _max_pool_positions(site: Site, node: Node, places: Term) -> Term:
    return places


@exports(ops.AveragePool)
def _average_pool(site: Site, node: Any, x: Term) -> Term:
    return site.target.average_pool(x, _pool(site, node.op.windows, x))


@exports(ops.ExpectedPool)
def _expected_pool(site: Site, node: Any, x: Term) -> Term:
    g, pool = site.target, _pool(site, node.op.windows, x)
    return g.average_pool(x * x, pool) / (g.average_pool(x, pool) + float(np.finfo("f").tiny))


@exports("Pooling")
def _pooling(site: Site, x: Term) -> Term | list[Term]:
    if site.param.global_pooling:
        method = schema.enum_name(site.param, "pool")
        if method != "STOCHASTIC" and len(site.step.tops) == 1:
            return site.target.global_pool("max" if method == "MAX" else "mean", x)
        x.fix(2)
    return site.through_ops(x)


@exports("Upsample")
def _upsample(site: Site, x: Term, mask: Term | None = None) -> Term:
    g = site.target
    if mask is None:
        return g.repeat_pixels(x, site.layer.scales)
    height, width = site.layer.sides(x.sizes(2))
    blank = g.let("blank", g.zeros([*x.sizes(0, 2), height * width], x))
    planes = g.let("planes", g.scatter(blank, g.flatten(mask, 2, 3), g.flatten(x, 2, 3), 2))
    return g.reshape(planes, [*x.sizes(0, 2), height, width])


@exports("Interp")
def _interp(site: Site, x: Term, model: Term | None = None) -> Term:
    g, start, end = site.target, -site.param.pad_beg, -site.param.pad_end
    sides = model.sizes(2) if model else site.layer.sides([size - (start + end) for size in x.sizes(2)])
    return g.interpolate(g.slice(x, dict.fromkeys((2, 3), (start, -end or None))) if start + end else x, sides)
