"""Ops that work per channel (axis 1), or across neighbouring channels."""

from dataclasses import dataclass, field
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.elementwise import Fill


def _by_channel(x: Array) -> Array:
    """As batch x channels x the rest."""
    return x.reshape(len(x), x.shape[1] if x.ndim > 1 else 1, -1)


def _normalized(xp: Any, x: Array, mean: Array | None, variance: Array | None, eps: float) -> Array:
    if mean is None or variance is None:
        return _by_channel(x)
    return (_by_channel(x) - mean[:, None]) / xp.sqrt(variance[:, None] + eps)


class Moments(Op):
    """Each channel's mean and biased variance."""

    def compute(self, xp: Any, x: Array) -> tuple[Array, Array]:
        return _by_channel(x).mean((0, 2), "float64"), _by_channel(x).var((0, 2), "float64")


class StoredMoments(Op):
    """The mean and variance that BatchNorm's sums stand for. A weight of zero gives zeros."""

    def compute(self, xp: Any, means: Array, variances: Array, weight: Array) -> tuple[Array, Array]:
        share = xp.where(weight == 0, 0, 1 / weight)
        return means * share, variances * share


@dataclass(frozen=True)
class UpdateMoments(Op):
    """Decays BatchNorm's sums and adds a batch's moments, the variance times `correction`."""

    decay: float
    correction: float
    changes_inputs = True

    def compute(self, xp: Any, means: Array, variances: Array, weight: Array, mean: Array, variance: Array) -> Any:
        means[...] = means * self.decay + mean
        variances[...] = variances * self.decay + variance * self.correction
        weight[...] = weight * self.decay + 1
        return ()


@dataclass(frozen=True)
class ChannelAffine(Op):
    """y = (x - mean) / sqrt(variance + eps) * scale + bias. The moments, the scale and the bias are each optional.

    With `own_moments` they are x's own, and the gradient allows for that.
    """

    eps: float = 0.0
    own_moments: bool = False
    decay: float = field(default=0.999, compare=False)  # of the stored moments, should an exported net go on learning

    def compute(
        self, xp: Any, x: Array, mean: Array | None, variance: Array | None, scale: Array | None, bias: Array | None
    ) -> Array:
        y = _normalized(xp, x, mean, variance, self.eps)
        y = y if scale is None else y * scale.reshape(-1, 1)
        return y if bias is None else y + bias.reshape(-1, 1)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, mean, variance, scale, bias = node.inputs
        if not (mean or scale):
            tape.send(bias, ChannelSums(), dy, None, None, None)
            tape.pass_on(x, dy)
            return
        total, weighted = (mean or scale).like(), (mean or scale).like()
        tape.emit(ChannelSums(self.eps), (dy, x, mean, variance), total, weighted)
        tape.pass_on(bias, total)
        tape.pass_on(scale, weighted)
        if self.own_moments:
            tape.send(x, ChannelAffineGradient(self.eps), dy, x, mean, variance, scale, total, weighted)
        else:
            zero = None
            if mean:
                zero = mean.like()
                tape.emit(Fill(0.0, mean.size), (), zero)
            tape.send(x, ChannelAffine(self.eps), dy, zero, variance, scale, None)


@dataclass(frozen=True)
class ChannelSums(Op):
    """Each channel's sum of dy and, if x is given, its sum of dy times the normalised x."""

    eps: float = 0.0

    def compute(self, xp: Any, dy: Array, x: Array | None, mean: Array | None, variance: Array | None) -> Any:
        total = _by_channel(dy).sum((0, 2), "float64")
        if x is None:
            return total
        return total, (_by_channel(dy) * _normalized(xp, x, mean, variance, self.eps)).sum((0, 2), "float64")


@dataclass(frozen=True)
class ChannelAffineGradient(Op):
    """The gradient of an x that was normalised by its own moments; `total` and `weighted` come from ChannelSums."""

    eps: float

    def compute(
        self,
        xp: Any,
        dy: Array,
        x: Array,
        mean: Array,
        variance: Array,
        scale: Array | None,
        total: Array,
        weighted: Array,
    ) -> Array:
        shared = (total[:, None] + weighted[:, None] * _normalized(xp, x, mean, variance, self.eps)) / (
            x.size // len(mean)
        )
        dx = (_by_channel(dy) - shared) / xp.sqrt(variance[:, None] + self.eps)
        return dx if scale is None else dx * scale.reshape(-1, 1)


@dataclass(frozen=True)
class RectifiedNorm(Op):
    """y = max(ChannelAffine's y, 0), where the moments are x's own.

    Its gradient's ops work out again where y is positive, from the x that they read anyway. Their first inputs are dy
    and this op's own.
    """

    eps: float

    def compute(self, xp: Any, x: Array, *settings: Array | None) -> Array:
        return xp.maximum(ChannelAffine(self.eps).compute(xp, x, *settings), 0)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, mean, _, scale, bias = node.inputs
        total, weighted = mean.like(), mean.like()
        tape.emit(RectifiedSums(self.eps), (dy, *node.inputs), total, weighted)
        tape.pass_on(bias, total)
        tape.pass_on(scale, weighted)
        tape.send(x, RectifiedNormGradient(self.eps), dy, *node.inputs, total, weighted)


def _gated(xp: Any, eps: float, dy: Array, *inputs: Array | None) -> Array:
    return xp.where(RectifiedNorm(eps).compute(xp, *inputs) > 0, _by_channel(dy), 0)


class RectifiedSums(ChannelSums):
    """ChannelSums of dy, where RectifiedNorm's result is positive."""

    def compute(self, xp: Any, dy: Array, *inputs: Array | None) -> Any:
        return super().compute(xp, _gated(xp, self.eps, dy, *inputs), *inputs[:3])


class RectifiedNormGradient(ChannelAffineGradient):
    """ChannelAffineGradient of dy, where RectifiedNorm's result is positive."""

    def compute(self, xp: Any, dy: Array, *inputs: Array) -> Array:
        return super().compute(xp, _gated(xp, self.eps, dy, *inputs[:5]), *inputs[:4], *inputs[5:])


@dataclass(frozen=True)
class _LocalResponse(Op):
    size: int
    alpha: float
    beta: float
    k: float

    def window_sums(self, xp: Any, x: Array) -> Array:
        padded = xp.pad(x, [(0, 0), (self.size // 2,) * 2] + [(0, 0)] * (x.ndim - 2))
        return sum(padded[:, start : start + x.shape[1]] for start in range(self.size))

    def base(self, xp: Any, x: Array) -> Array:
        return self.k + self.alpha / self.size * self.window_sums(xp, x * x)


class LRN(_LocalResponse):
    """y = x * (k + alpha / size * the sum of x**2 over `size` neighbouring channels) ** -beta"""

    def compute(self, xp: Any, x: Array) -> Array:
        return x * self.base(xp, x) ** -self.beta

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], LRNGradient(self.size, self.alpha, self.beta, self.k), dy, node.inputs[0])


class LRNGradient(_LocalResponse):
    def compute(self, xp: Any, dy: Array, x: Array) -> Array:
        base = self.base(xp, x)
        direct = dy * base**-self.beta
        return direct - 2 * self.alpha * self.beta / self.size * x * self.window_sums(xp, direct * x / base)
