"""Export rules for convolution, pooling and resizing."""

import operator
from typing import Any

import numpy as np

from netrun.convert.model import Weight
from netrun.convert.site import Site, exports
from netrun.convert.targets.vocabulary import Learned, PoolWindows, Term
from netrun.errors import require
from netrun.plan import ops
from netrun.plan.graph import Node

_SETTINGS = operator.attrgetter(*(f"op.windows.{name}" for name in ("kernel", "stride", "pad", "dilation")))


@exports(ops.Convolution, ops.ConvolutionInputGradient, sized=True, weights=True)
def _convolution(site: Site, node: Any, x: Term, weights: Learned, bias: Learned | None = None) -> Term:
    g, op, transposed = site.target, node.op, isinstance(node.op, ops.ConvolutionInputGradient)
    site.fix(node, _SETTINGS)
    if transposed and (shift := site.absorb(node, lambda after: _adds_stored_bias(site, after))):
        bias = site.operand(shift.inputs[4])
    if not op.windows.kernel:
        require(op.groups == 1 and not transposed, "without spatial axes, only a plain Convolution has an equivalent")
        return g.linear(x, x.rank, weights, bias)
    return g.convolve(x, weights, bias, op.windows, op.groups, transposed)


def _adds_stored_bias(site: Site, node: Node) -> bool:
    return isinstance(node.op, ops.ChannelAffine) and not any(node.inputs[1:4]) and site.is_stored(node.inputs[4])


@exports(ops.Unfold, sized=True)
def _unfold(site: Site, node: Any, x: Term) -> Term:
    """As a convolution whose filters each pick one tap."""
    site.fix(node, _SETTINGS)
    windows = node.op.windows
    require(x.rank == len(windows.kernel) + 2, "only an Im2col with the channels on axis 1 has an equivalent")
    [channels] = x.fix(1, 2)
    picks = np.tile(np.eye(windows.taps, dtype=np.float32), (channels, 1)).reshape(-1, 1, *windows.kernel)
    return site.target.convolve(x, Weight(picks), None, windows, channels)


def _is_global(site: Site, node: Any) -> bool:
    """Whether the layer took its one window's sides from the input."""
    w = node.op.windows
    follows = not site.varying(node, lambda each: each.op.windows.kernel == each.op.windows.inputs)
    return all(map(operator.is_, w.kernel, w.inputs)) and follows and not any(w.pad)


def _pool(site: Site, node: Any, x: Term) -> PoolWindows:
    """Caffe rounds the number of windows up, but drops one that would start beyond the input."""
    site.fix(node, _SETTINGS)
    w, overhang = node.op.windows, []
    require(set(w.dilation) == {1}, "only pooling without dilation has an equivalent")
    for axis, (side, count, kernel, step, pad) in enumerate(
        zip(w.inputs, w.outputs, w.kernel, w.stride, w.pad, strict=True), 2
    ):
        declared = max((count - 1) * step + kernel - side - 2 * pad, 0)
        any_size = min(step - 1, kernel - 1 - pad) * isinstance(w, ops.RoundedUpWindows)
        if declared > any_size:
            x.fix(axis, axis + 1)
        overhang.append(any_size if x.depends[axis] else declared)
    return PoolWindows(w.kernel, w.stride, w.pad, tuple(overhang))


@exports(ops.MaxPool, sized=True)
def _max_pool(site: Site, node: Node, x: Term) -> list[Term]:
    places = any(map(site.readers, node.outputs[1:]))
    if _is_global(site, node) and not places:
        return [site.target.global_pool("max", x)]
    return site.target.max_pool(x, _pool(site, node, x), places)


@exports(ops.MaxPoolPositions, sized=True)
def _max_pool_positions(site: Site, node: Node, places: Term) -> Term:
    return places


@exports(ops.AveragePool, sized=True)
def _average_pool(site: Site, node: Node, x: Term) -> Term:
    g = site.target
    return g.global_pool("mean", x) if _is_global(site, node) else g.average_pool(x, _pool(site, node, x))


@exports(ops.ExpectedPool, sized=True)
def _expected_pool(site: Site, node: Node, x: Term) -> Term:
    g, pool = site.target, _pool(site, node, x)
    return g.average_pool(x * x, pool) / (g.average_pool(x, pool) + float(np.finfo("f").tiny))


@exports(ops.RepeatPixels)
def _repeat_pixels(site: Site, node: Any, x: Term) -> Term:
    return site.target.repeat_pixels(x, node.op.factors)


@exports(ops.Unpool)
def _unpool(site: Site, node: Node, blank: Term, x: Term, places: Term) -> Term:
    g = site.target
    rows = [site.size(node.inputs[0], lambda value: value.shape[0]), -1]
    planes = g.scatter(g.let("blank", blank), g.reshape(places, rows), g.reshape(x, rows), 1)
    return g.reshape(g.let("planes", planes), site.sizes(node.output))


@exports(ops.Resize, ops.Interpolate, sized=True)
def _resize(site: Site, node: Node, x: Term) -> Term:
    require(x.rank == 4 and x.shape[:2] == node.output.shape[:2], "only resizing an image's sides has an equivalent")
    return site.target.interpolate(x, site.sizes(node.output, lambda value: value.shape[2:]))
