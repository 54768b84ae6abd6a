"""Ops on class scores."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.linear import around

SMALLEST_PROBABILITY = float(np.finfo(np.float32).tiny)  # caps one sample's loss at 87.34, as in Caffe
LABEL_SLACK = 1e-3  # a label this near a whole number is that number, as where a data layer has scaled a mask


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

    nouns: ClassVar[tuple[str, str]] = "label", "classes"

    def classes(self, xp: Any, labels: Array, count: int) -> tuple[Array, Array, Array]:
        """The labels as integers, which of them count, and the fault. The others become 0."""
        labels = labels.ravel()
        labels = xp.where(abs(labels - xp.rint(labels)) <= LABEL_SLACK, xp.rint(labels), labels)
        ignored = labels == (xp.nan if self.ignore_label is None else self.ignore_label)
        counted = (labels >= 0) & (labels < count) & (labels == xp.floor(labels)) & ~ignored
        wrong = ~(counted | ignored)
        first = wrong.argmax()
        fault = xp.where(wrong[first], xp.stack([first + 1.0, labels[first]]), 0)
        return xp.where(counted, labels, 0).astype(int), counted, fault

    def unpack(self, xp: Any, scores: Array, labels: Array) -> tuple[Array, Array, Array, Array]:
        """The scores as outer x classes x inner, then `classes`, with its two arrays as outer x 1 x inner."""
        outer, count, inner = around(scores.shape, self.axis, self.axis + 1)
        classes, counted, fault = self.classes(xp, labels, count)
        return (
            scores.reshape(outer, count, inner),
            classes.reshape(outer, 1, inner),
            counted.reshape(outer, 1, inner),
            fault,
        )


@dataclass(frozen=True)
class LogLoss(Labelled):
    """The sum of -log(probability of the label), over `divisor` or else over the number of labels that count.

    The probabilities are the softmax of the scores, which get the gradient. The third output is the divisor used.
    """

    divisor: int | None

    def compute(self, xp: Any, scores: Array, probabilities: Array, labels: Array) -> tuple[Array, Array, Array]:
        probabilities, classes, counted, fault = self.unpack(xp, probabilities, labels)
        likelihoods = xp.take_along_axis(probabilities, classes, 1)
        losses = xp.where(counted, -xp.log(xp.maximum(likelihoods, SMALLEST_PROBABILITY)), 0)
        divisor = xp.maximum(counted.sum() if self.divisor is None else xp.asarray(self.divisor), 1)
        return losses.sum(dtype="float64") / divisor, fault, divisor

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        scores, probabilities, labels = node.inputs
        tape.send(scores, LogLossGradient(self.axis, self.ignore_label), dy, probabilities, labels, node.outputs[2])


class LogLossGradient(Labelled):
    def compute(self, xp: Any, dy: Array, probabilities: Array, labels: Array, divisor: Array) -> Array:
        probabilities, classes, counted, _ = self.unpack(xp, probabilities, labels)
        chosen = classes == xp.arange(probabilities.shape[1])[:, None]
        return xp.where(counted, probabilities - chosen, 0) * (dy / divisor)


@dataclass(frozen=True)
class Accuracy(Labelled):
    """The share of labels that rank among the `top_k` scores; the third output has that share for each class.

    Among equal scores the higher class ranks first. A label whose score is NaN is a miss.
    """

    top_k: int

    def compute(self, xp: Any, scores: Array, labels: Array) -> tuple[Array, Array, Array]:
        scores, classes, counted, fault = self.unpack(xp, scores, labels)
        own, numbers = xp.take_along_axis(scores, classes, 1), xp.arange(scores.shape[1], dtype="int32")[:, None]
        ahead = (scores > own) | ((scores == own) & (numbers > classes.astype("int32")))
        hits = counted & (ahead.sum(1, "int32", keepdims=True) < self.top_k) & (own == own)
        right, seen = (xp.bincount(classes.ravel(), flags.ravel(), len(numbers)) for flags in (hits, counted))
        return right.sum() / xp.maximum(seen.sum(), 1), fault, right / xp.maximum(seen, 1)
