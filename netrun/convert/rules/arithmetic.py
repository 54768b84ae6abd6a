"""Activations, sums, products and normalisations."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

from netrun.convert.export import Site, exports
from netrun.convert.model import Affine, Weight
from netrun.convert.targets.vocabulary import Operand, Target, Term
from netrun.formats import schema
from netrun.layer_types.base import axis_of
from netrun.plan import ops
from netrun.plan.graph import Node, Op

_FUNCTIONS: dict[type[Op], Callable[..., Term]] = {  # of the target, the op and its inputs
    ops.Abs: lambda g, op, x: g.call("Abs", x),
    ops.Clip: lambda g, op, x: g.call("Clip", x, op.low, op.high),
    ops.ELU: lambda g, op, x: g.call("Elu", x, alpha=op.alpha),
    ops.Exp: lambda g, op, x: g.call("Exp", x * op.scale + op.shift),
    ops.Log: lambda g, op, x: g.call("Log", x * op.scale + op.shift) * op.factor,
    ops.LRN: lambda g, op, x: g.call("LRN", x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.k),
    ops.Maximum: lambda g, op, a, b: g.call("Max", a, b),
    ops.Power: lambda g, op, x: (x * op.scale + op.shift) ** op.power,
    ops.Product: lambda g, op, *factors: functools.reduce(operator.mul, factors),
    ops.ReLU: lambda g, op, x: g.call("LeakyRelu", x, alpha=op.slope) if op.slope else g.call("Relu", x),
    ops.Sigmoid: lambda g, op, x: g.call("Sigmoid", x),
    ops.Softmax: lambda g, op, x: g.call("Softmax", x, axis=op.axis),
    ops.Softplus: lambda g, op, x: g.call("Softplus", x),
    ops.Sum: lambda g, op, *terms: functools.reduce(operator.add, map(operator.mul, terms, op.coefficients)),
    ops.Swish: lambda g, op, x: x * g.call("Sigmoid", x * op.beta),
    ops.TanH: lambda g, op, x: g.call("Tanh", x),
    ops.Threshold: lambda g, op, x: g.exceeds(x, op.threshold),
}


@exports(*_FUNCTIONS)
def _function(site: Site, node: Node, *inputs: Term) -> Term:
    return _FUNCTIONS[type(node.op)](site.target, node.op, *inputs)


@exports("Dropout")
def _dropout(site: Site, x: Term) -> Term:
    return site.target.dropout(x, site.param.dropout_ratio) * site.layer.gain


@exports("PReLU")
def _prelu(site: Site, x: Term) -> Term:
    return site.target.prelu(x, site.weights[0])


@exports("InnerProduct")
def _inner_product(site: Site, x: Term) -> Term:
    g, axis = site.target, axis_of(site.step.bottoms[0], site.param.axis)
    weight, bias, *_ = *site.weights, None
    assert weight
    rows = g.flatten(x, axis, x.rank - 1)
    if site.param.transpose:
        return rows @ g.weight(weight) + (g.weight(bias, "bias") if bias else 0)
    return g.linear(rows, axis + 1, weight, bias)


@exports("Embed")
def _embed(site: Site, x: Term) -> Term:
    g, (table, *bias) = site.target, site.weights
    return g.gather(g.weight(table), x) + (g.weight(bias[0], "bias") if bias else 0)


def aligned(g: Target, operand: Term | Weight, x: Term, axis: int, role: str = "weight") -> Term:
    """Caffe matches an operand with x's axes from `axis` on, where broadcasting matches it with the last."""
    term, rank = (
        (g.weight(operand, role), operand.values.ndim) if isinstance(operand, Weight) else (operand, operand.rank)
    )
    return g.unsqueeze(term, max(x.rank - axis % x.rank - rank, 0)) if rank else term


@exports("Scale")
def _scale(site: Site, x: Term, *given: Term) -> Term:
    operands: list[Term | Weight] = [*given, *site.weights]
    scale, *bias = operands
    y = x * aligned(site.target, scale, x, site.param.axis)
    return y + aligned(site.target, bias[0], x, site.param.axis, "bias") if bias else y


@exports("Bias")
def _bias(site: Site, x: Term, *given: Term) -> Term:
    return x + aligned(site.target, given[0] if given else site.weights[0], x, site.param.axis, "bias")


def _centred(g: Target, x: Term, axes: Sequence[int]) -> tuple[Term, Callable[[], Term]]:
    """x less its mean, and a way to get its variance."""
    y = g.let("centred", x - g.reduce("mean", x, axes))
    return y, lambda: g.reduce("mean", y * y, axes)


@exports(ops.Moments)
def _moments(site: Site, node: Node, x: Term) -> list[Term]:
    """They are worked out where they are used."""
    return []


@exports(ops.ChannelAffine)
def _channel_affine(site: Site, node: Node, x: Term, mean: Any, variance: Any, scale: Any, bias: Any) -> Term:
    g, op = site.target, cast(ops.ChannelAffine, node.op)
    if site.scale:
        scale, bias = site.scale.scale, site.scale.bias
    if mean and 2 <= x.rank <= 5:
        decay = site.param.momentum if site.layer.type == "BN" else site.param.moving_average_fraction
        return g.batch_norm(x, Affine(mean, variance, scale, bias, op.eps), decay)

    def each(operand: Weight | Term, role: str) -> Operand:
        return aligned(g, operand, x, 1, role)

    y = x
    if op.own_moments:
        y, spread = _centred(g, x, [axis for axis in range(x.rank) if axis != 1])
        y = y / g.call("Sqrt", spread() + op.eps)
    elif mean:
        y = (x - each(mean, "mean")) / g.call("Sqrt", aligned(g, variance, x, 1, "variance") + op.eps)
    return y * (each(scale, "weight") if scale else 1) + (each(bias, "bias") if bias else 0)


@exports("MVN")
def _mvn(site: Site, x: Term) -> Term:
    g, p = site.target, site.param
    y, spread = _centred(g, g.let("image", g.unsqueeze(x, 4 - x.rank)), range(1 if p.across_channels else 2, 4))
    return y / (g.call("Sqrt", spread()) + p.eps) if p.normalize_variance else y


@exports("Reduction")
def _reduction(site: Site, x: Term) -> Term:
    g, operation = site.target, schema.enum_name(site.param, "operation")
    terms = g.call("Abs", x) if operation == "ASUM" else x * x if operation == "SUMSQ" else x
    axes = range(site.param.axis % x.rank, x.rank)
    return g.reduce("mean" if operation == "MEAN" else "sum", terms, axes, keep=False) * site.param.coeff


@exports("ReLU6")
def _relu6(site: Site, x: Term) -> Term:
    return site.target.call("Clip", x, 0.0, 6.0)


@exports("Axpy")
def _axpy(site: Site, a: Term, x: Term, y: Term) -> Term:
    return (a if a.rank == x.rank else site.target.reshape(a, [*a.sizes(0, 2), *[1] * (x.rank - 2)])) * x + y


@exports("Normalize")
def _normalize(site: Site, x: Term) -> Term:
    g, axes = site.target, range(1, x.rank if site.param.across_spatial else 2)
    return x / g.call("Sqrt", g.reduce("sum", x * x, axes) + site.param.eps) * aligned(g, site.weights[0], x, 1)
