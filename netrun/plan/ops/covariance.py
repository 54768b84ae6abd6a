"""The ops of a 1 x 1 convolution whose BatchNorm is worked out from its input; see plan/bottlenecks.py.

With a the input, less its mean, and n its number of pixels, `spread` is W a a'. Filters are outputs x inputs x 1....
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.linear import MatrixProduct
from netrun.plan.ops.normalization import ChannelSums
from netrun.plan.ops.spatial.convolution import Convolution, ConvolutionWeightGradient

# The rounding of a a' hides a variance below this share of what uncorrelated inputs would give.
LEAST_VARIANCE = 2.0**-9


class Centred(Op):
    """x, less each channel's mean."""

    def compute(self, xp: Any, x: Array, mean: Array) -> Array:
        return x - mean.reshape(-1, *[1] * (x.ndim - 2))


@dataclass(frozen=True)
class _FromCovariance(Op):
    pixels: int
    eps: float

    def gains(self, xp: Any, variance: Array, scale: Array | None) -> Array:
        return ((1 if scale is None else scale) / xp.sqrt(variance + self.eps))[:, None]


class NormalizedFilters(_FromCovariance):
    """The filters times scale / sqrt(variance + eps), and their transpose; then the convolution's mean and variance."""

    def compute(self, xp: Any, weights: Array, spread: Array, *vectors: Array) -> tuple[Array, ...]:
        (input_mean, input_variance, bias, scale), w = vectors, weights.reshape(len(weights), -1)
        variance = (w * spread.reshape(w.shape)).sum(1) / self.pixels
        variance = xp.maximum(variance, LEAST_VARIANCE * (w * w) @ input_variance)
        filters = w * self.gains(xp, variance, scale)
        return filters, filters.T, w @ input_mean + (0 if bias is None else bias), variance


class NormalizedFiltersGradient(_FromCovariance):
    """From `products`, which is dy a', and the `total` of dy: the gradients of the weights and of the scale.

    The third output, times W, is the matrix by which a's gradient depends on a. The fourth is -total / n.
    """

    def compute(self, xp: Any, products: Array, weights: Array, spread: Array, *vectors: Array) -> tuple[Array, ...]:
        (variance, scale, total), w = vectors, weights.reshape(len(weights), -1)
        products, inverse = products.reshape(w.shape), self.gains(xp, variance, None)
        weighted = inverse * (w * products).sum(1, keepdims=True)
        gains, share = self.gains(xp, variance, scale), weighted * inverse / self.pixels
        return gains * (products - share * spread.reshape(w.shape)), weighted, -gains * share * w, -total / self.pixels


class CorrectedConvolution(Convolution):
    """A convolution plus a fourth input, rounded once. That is so small that a rounded result would not move for it."""

    def compute(self, xp: Any, x: Array, weights: Array, bias: Array | None, *correction: Array) -> Array:
        return super().compute(xp, x, weights, bias).reshape(correction[0].shape) + correction[0]


class Sources(NamedTuple):
    """What a NormalizedConvolution's inputs were made from. Its gradient goes straight to these."""

    x: Value
    weights: Value
    scale: Value | None
    spread: Value
    variance: Value
    transposed: Value


@dataclass(frozen=True)
class NormalizedConvolution(Convolution):
    """A convolution of Centred's result by NormalizedFilters', with the gradient of a convolution and a BatchNorm."""

    eps: float
    sources: Sources

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        (centred, filters, shift), (x, weights, scale, spread, variance, transposed) = node.inputs, self.sources
        (outputs, inputs, *ones), pointwise = weights.shape, (self.windows, 1)

        def apply(op: Op, *operands: Value | None, shape: tuple[int, ...]) -> Value:
            tape.emit(op, operands, result := Value(shape))
            return result

        total = apply(ChannelSums(), dy, None, None, None, shape=(outputs,))
        products = apply(ConvolutionWeightGradient(*pointwise), centred, dy, shape=weights.shape)
        results = weights.like(), total.like(), weights.like(), Value((1, outputs))
        op = NormalizedFiltersGradient(x.size // inputs, self.eps)
        tape.emit(op, (products, weights, spread, variance, scale, total), *results)
        for target, gradient in (shift, total), (weights, results[0]), (scale, results[1]):
            tape.pass_on(target, gradient)
        square = MatrixProduct(inputs, outputs, inputs, transposed_a=True)
        slopes = apply(square, results[2], weights, None, shape=(inputs, inputs, *ones))
        correction = apply(Convolution(*pointwise), centred, slopes, None, shape=x.shape)
        offset = apply(MatrixProduct(1, outputs, inputs), results[3], filters, None, shape=(inputs,))
        tape.send(x, CorrectedConvolution(*pointwise), dy, transposed, offset, correction)
