"""Export rules for activations, sums, products and normalisations."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from netrun.convert.model import Affine, Weight
from netrun.convert.site import LayerSite, Site, exports, exports_layer
from netrun.convert.targets.vocabulary import Learned, Target, Term
from netrun.plan import ops
from netrun.plan.graph import Node, Op

_FUNCTIONS: dict[type[Op], Callable[..., Term]] = {  # of the target, the op and its inputs
    ops.Abs: lambda g, op, x: g.call("Abs", x),
    ops.Clip: lambda g, op, x: g.call("Clip", x, op.low, op.high),
    ops.ELU: lambda g, op, x: g.call("Elu", x, alpha=op.alpha),
    ops.Exp: lambda g, op, x: g.call("Exp", x * op.scale + op.shift),
    ops.Gather: lambda g, op, table, rows: g.gather(table, rows),
    ops.InverseDeviation: lambda g, op, x: 1 / (g.call("Sqrt", x) + op.eps),
    ops.Log: lambda g, op, x: g.call("Log", x * op.scale + op.shift) * op.factor,
    ops.LRN: lambda g, op, x: g.call("LRN", x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.k),
    ops.Maximum: lambda g, op, a, b: g.call("Max", a, b),
    ops.Power: lambda g, op, x: (x * op.scale + op.shift) ** op.power,
    ops.Product: lambda g, op, *factors: functools.reduce(operator.mul, factors),
    ops.Sigmoid: lambda g, op, x: g.call("Sigmoid", x),
    ops.Softmax: lambda g, op, x: g.softmax(x, op.axis),
    ops.Softplus: lambda g, op, x: g.call("Softplus", x),
    ops.Sum: lambda g, op, *terms: functools.reduce(operator.add, map(operator.mul, terms, op.coefficients)),
    ops.Swish: lambda g, op, x: x * g.call("Sigmoid", x * op.beta),
    ops.TanH: lambda g, op, x: g.call("Tanh", x),
    ops.Threshold: lambda g, op, x: g.exceeds(x, op.threshold),
}


@exports(*_FUNCTIONS)
def _function(site: Site, node: Node, *inputs: Term) -> Term:
    return _FUNCTIONS[type(node.op)](site.target, node.op, *inputs)


@exports(ops.ReLU)
def _relu(site: Site, node: Any, x: Term) -> Term:
    if node.op.slope:
        return site.target.call("LeakyRelu", x, alpha=node.op.slope)
    clip = site.absorb(node, lambda after: isinstance(after.op, ops.Clip) and after.op.low <= 0 <= after.op.high)
    return site.target.call("Clip", x, 0.0, float(clip.op.high)) if clip else site.target.call("Relu", x)


@exports(ops.Rectify, weights=True)
def _rectify(site: Site, node: Node, x: Term, slope: Learned) -> Term:
    return site.target.prelu(x, slope)


@exports_layer("Dropout")
def _dropout(site: LayerSite, x: Term) -> Term:
    """In the TEST phase it emits no op, but a PyTorch module should drop again when it is trained."""
    return site.target.dropout(x, site.param.dropout_ratio) * site.layer.gain


def _affine(g: Target, x: Term, rank: int, axis: int, scale: Learned | None, bias: Learned | None) -> Term:
    y = x * _aligned(g, scale, rank, axis, "weight") if scale else x
    return y + _aligned(g, bias, rank, axis, "bias") if bias else y


def _aligned(g: Target, operand: Learned, rank: int, axis: int, role: str) -> Term:
    """The operand, made to broadcast against the axes from `axis` on, and not against the last ones."""
    own = operand.values.ndim if isinstance(operand, Weight) else operand.rank
    return g.unsqueeze(g.weight(operand, role), max(rank - axis - own, 0) if own else 0)


@exports(ops.Scale, weights=True)
def _scale(site: Site, node: Any, x: Term, scale: Learned | None, bias: Learned | None = None) -> Term:
    return _affine(site.target, x, x.rank, node.op.axis, scale, bias)


@exports(ops.Linear, weights=True)
def _linear(site: Site, node: Any, x: Term, weights: Learned, bias: Learned | None = None) -> Term:
    g, axis = site.target, node.op.axis
    rows = g.flatten(x, axis, x.rank - 1)
    if node.op.transposed:
        return rows @ g.weight(weights) + (g.weight(bias, "bias") if bias else 0)
    return g.linear(rows, axis + 1, weights, bias)


@exports(ops.Reduce)
def _reduce(site: Site, node: Any, x: Term, factor: Term | None = None) -> Term:
    op, terms = node.op, x * (factor or 1)
    total = site.target.reduce("mean" if op.mean else "sum", terms, op.axes, op.keep) if op.axes else terms
    return total * op.coefficient


@exports(ops.Moments)
def _moments(site: Site, node: Node, x: Term) -> list[Term]:
    g, axes = site.target, [axis for axis in range(x.rank) if axis != 1]
    mean = g.let("mean", g.reduce("mean", x, axes))
    return [g.reshape(each, [-1]) for each in (mean, g.reduce("mean", (x - mean) ** 2, axes))]


@exports(ops.ChannelAffine, weights=True)
def _channel_affine(site: Site, node: Any, x: Term, mean: Any, variance: Any, scale: Any, bias: Any) -> Term:
    g, eps = site.target, node.op.eps
    if site.scale:
        scale, bias = site.scale.scale, site.scale.bias
    if mean and 2 <= x.rank <= 5 and not any(isinstance(each, Term) for each in (mean, variance, scale, bias)):
        return g.batch_norm(x, Affine(mean, variance, scale, bias, eps), node.op.decay)
    y = x
    if mean:
        centred = x - _aligned(g, mean, x.rank, 1, "mean")
        y = centred / g.call("Sqrt", _aligned(g, variance, x.rank, 1, "variance") + eps)
    return _affine(g, y, x.rank, 1, scale, bias)


@exports(ops.MatrixProduct, ops.BroadcastScale, ops.ProductSum, sized=True)
def _sized_product(site: Site, node: Any, *inputs: Any) -> Term:
    """The ops that Linear, Scale and Reduce expand to, for a layer that gives their sizes itself."""
    g, op = site.target, node.op

    def matrix(x: Term, transposed: bool, read: Callable[[Any], tuple[int, int]]) -> Term:
        y = g.reshape(x, site.sizes(node, lambda each: read(each.op)[:: -1 if transposed else 1]))
        return g.call("Transpose", y, perm=(1, 0)) if transposed else y

    if isinstance(op, ops.MatrixProduct):
        a, b, bias = inputs
        y = matrix(a, op.transposed_a, lambda op: (op.rows, op.depth))
        y = y @ matrix(b, op.transposed_b, lambda op: (op.depth, op.columns)) + (g.reshape(bias, [-1]) if bias else 0)
    elif isinstance(op, ops.ProductSum):
        terms = g.reshape(inputs[0] * (inputs[1] or 1), site.sizes(node, lambda each: each.op.sizes))
        y = g.reduce("sum", terms, (0, 2))
    else:
        (x, scale, bias), sizes = inputs, site.sizes(node, lambda each: each.op.sizes)
        y = g.reshape(x, sizes) if x else g.zeros(sizes, site.any_term()) + 1
        y = y * (g.reshape(scale, [-1, 1]) if scale else 1) + (g.reshape(bias, [-1, 1]) if bias else 0)
    return g.reshape(y, site.sizes(node.output))
