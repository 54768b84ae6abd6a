"""Ops on class scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.linear import around

SMALLEST_PROBABILITY = float(np.finfo(np.float32).tiny)  # caps one sample's loss at 87.34, as in Caffe


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def compute(self, xp: Any, x: Array) -> Array:
        powers = xp.exp(x - x.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], SoftmaxGradient(self.axis), dy, node.output)


@dataclass(frozen=True)
class SoftmaxGradient(Op):
    axis: int

    def compute(self, xp: Any, dy: Array, y: Array) -> Array:
        return y * (dy - (dy * y).sum(self.axis, keepdims=True))


@dataclass(frozen=True)
class Labelled(Op):
    """An op on scores, with the classes along `axis`, and one label for each prediction.

    A forward op's second output is its fault: (1 + the index of the first label that is no class, that label),
    or zeros. Such a label counts as ignored, so that it reads nothing, and the net raises an error after the pass.
    """

    axis: int
    ignore_label: int | None

    def unpack(self, xp: Any, scores: Array, labels: Array) -> tuple[Array, Array, Array, Array]:
        """Scores and one-hot labels as outer x classes x inner, which labels count, and the fault."""
        outer, classes, inner = around(scores.shape, self.axis, self.axis + 1)
        labels = labels.reshape(outer, 1, inner)
        ignored = labels == (xp.nan if self.ignore_label is None else self.ignore_label)
        chosen = (labels == xp.arange(classes)[:, None]) & ~ignored
        counted = chosen.any(1, keepdims=True)
        wrong = (~counted & ~ignored).ravel()
        first = wrong.argmax()
        fault = xp.where(wrong[first], xp.stack([first + 1.0, labels.ravel()[first]]), 0)
        return scores.reshape(chosen.shape), chosen, counted, fault


@dataclass(frozen=True)
class LogLoss(Labelled):
    """The sum of -log(probability of the label), over `divisor` or else over the number of labels that count.

    The probabilities are the softmax of the scores, which get the gradient. The third output is the divisor used.
    """

    divisor: int | None

    def compute(self, xp: Any, scores: Array, probabilities: Array, labels: Array) -> tuple[Array, Array, Array]:
        probabilities, chosen, counted, fault = self.unpack(xp, probabilities, labels)
        likelihoods = xp.where(chosen, probabilities, 0).sum(1, keepdims=True)
        losses = xp.where(counted, -xp.log(xp.maximum(likelihoods, SMALLEST_PROBABILITY)), 0)
        divisor = xp.maximum(counted.sum() if self.divisor is None else xp.asarray(self.divisor), 1)
        return losses.sum(dtype="float64") / divisor, fault, divisor

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        scores, probabilities, labels = node.inputs
        tape.send(scores, LogLossGradient(self.axis, self.ignore_label), dy, probabilities, labels, node.outputs[2])


class LogLossGradient(Labelled):
    def compute(self, xp: Any, dy: Array, probabilities: Array, labels: Array, divisor: Array) -> Array:
        probabilities, chosen, counted, _ = self.unpack(xp, probabilities, labels)
        return xp.where(counted, probabilities - chosen, 0) * (dy / divisor)


@dataclass(frozen=True)
class Accuracy(Labelled):
    """The share of labels that rank among the `top_k` scores; the third output has that share for each class.

    Among equal scores the higher class ranks first. A label whose score is NaN is a miss.
    """

    top_k: int

    def compute(self, xp: Any, scores: Array, labels: Array) -> tuple[Array, Array, Array]:
        scores, chosen, counted, fault = self.unpack(xp, scores, labels)
        own = xp.where(chosen, scores, 0).sum(1, keepdims=True)
        higher_class = xp.cumsum(chosen, 1) > chosen
        rank = ((scores > own) | ((scores == own) & higher_class)).sum(1, keepdims=True)
        hits = (chosen & (rank < self.top_k) & (own == own)).sum((0, 2))
        return hits.sum() / xp.maximum(counted.sum(), 1), fault, hits / xp.maximum(chosen.sum((0, 2)), 1)
