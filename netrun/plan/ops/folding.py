"""The weights and bias with which a product or convolution gives what a ChannelAffine would make of its output."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Op


@dataclass(frozen=True)
class _Folded(Op):
    eps: float

    def gain(self, xp: Any, variance: Array | None, scale: Array | None) -> Array:
        gain = 1 if variance is None else 1 / xp.sqrt(variance + self.eps)
        return gain if scale is None else gain * scale.ravel()


@dataclass(frozen=True)
class FoldedWeights(_Folded):
    axis: int  # of the outputs
    groups: int = 1  # along the first axis, if each has outputs of its own along the second

    def compute(self, xp: Any, weights: Array, variance: Array | None, scale: Array | None) -> Array:
        gain = self.gain(xp, variance, scale).reshape(self.groups, *[1] * self.axis, -1, 1)
        return weights.reshape(self.groups, *[len(weights) // self.groups] * self.axis, gain.shape[-2], -1) * gain


class FoldedBias(_Folded):
    def compute(self, xp: Any, *inputs: Array | None) -> Array:
        bias, mean, variance, scale, shift = inputs
        bias, mean, shift = (0 if term is None else term.ravel() for term in (bias, mean, shift))
        return (bias - mean) * self.gain(xp, variance, scale) + shift
