"""Convolution over any number of axes. Data is batch x channels x ..., weights outputs x channels/groups x ...."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.normalization import ChannelSums
from netrun.plan.ops.spatial.windows import Windows


@dataclass(frozen=True)
class _Filtering(Op):
    windows: Windows
    groups: int

    def by_group(self, data: Array) -> Array:
        """As batch x groups x channels x pixels."""
        return data.reshape(len(data), self.groups, data.shape[1] // self.groups, -1)

    def by_tap(self, weights: Array) -> Array:
        """As taps x groups x outputs x channels."""
        return weights.reshape(self.groups, -1, weights.shape[1], self.windows.taps).transpose(3, 0, 1, 2).copy()


class Convolution(_Filtering):
    """y[n, k, o] = bias[k] + sum over taps t and the channels c of k's group of weights[k, c, t] * x[n, c, o + t]"""

    def output_shape(self, *inputs: Value) -> Shape:
        return inputs[0].shape[0], inputs[1].shape[0], *self.windows.outputs

    def compute(self, xp: Any, x: Array, weights: Array, bias: Array | None) -> Array:
        taps = zip(self.by_tap(weights), self.windows.gather(xp, x), strict=True)
        y = sum(matrix @ self.by_group(seen) for matrix, seen in taps)
        return y if bias is None else y + bias.reshape(self.groups, -1, 1)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, weights, bias = node.inputs
        tape.send(bias, ChannelSums(), dy, None, None, None)
        tape.send(weights, ConvolutionWeightGradient(self.windows, self.groups), x, dy)
        tape.send(x, ConvolutionInputGradient(self.windows, self.groups), dy, weights)


class ConvolutionInputGradient(_Filtering):
    """It has a bias only once planning has folded one in."""

    def output_shape(self, *inputs: Value) -> Shape:
        return inputs[0].shape[0], inputs[1].shape[1] * self.groups, *self.windows.inputs

    def compute(self, xp: Any, dy: Array, weights: Array, bias: Array | None = None) -> Array:
        matrices, grouped = self.by_tap(weights).swapaxes(2, 3), self.by_group(dy)
        dx = self.windows.scatter(xp, lambda t: (matrices[t] @ grouped).reshape(len(dy), -1, *self.windows.outputs))
        return dx if bias is None else dx + bias.reshape(-1, *[1] * (dx.ndim - 2))

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        """As a forward op, this is deconvolution."""
        x, weights = node.inputs
        tape.send(weights, ConvolutionWeightGradient(self.windows, self.groups), dy, x)
        tape.send(x, Convolution(self.windows, self.groups), dy, weights, None)


class ConvolutionWeightGradient(_Filtering):
    def compute(self, xp: Any, x: Array, dy: Array) -> Array:
        grouped = self.by_group(dy)
        taps = [(grouped @ self.by_group(seen).swapaxes(2, 3)).sum(0) for seen in self.windows.gather(xp, x)]
        return xp.stack(taps, -1)
