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
    label_bottom: ClassVar[int] = 1  # which of its layer's bottoms has the labels

    def complaint(self, label: float, count: int) -> str:
        """What a faulty sample has, in the words of a message."""
        noun, classes = self.nouns
        hint = "; labels count from 0" * (label == count and noun == "label")
        return f"the {noun} {label:.9g}, but the {classes} are 0 to {count - 1}{hint}"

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


@dataclass(frozen=True, kw_only=True)
class Targeted(Labelled):
    """An op on the cross-entropy between probabilities and labels, times any `weights` of the labels' classes.

    The target for the label's class is 1 - `smoothing`, and the other classes share the rest equally.
    """

    weights: tuple[float, ...] = ()
    smoothing: float = 0

    def targets(self, count: int) -> tuple[float, float]:
        """For the label's class, and for each other."""
        return 1 - self.smoothing, self.smoothing / max(count - 1, 1)

    def weighted(self, xp: Any, terms: Array, classes: Array, counted: Array) -> Array:
        return xp.where(counted, terms * xp.asarray(self.weights, terms.dtype)[classes] if self.weights else terms, 0)

    def losses(self, xp: Any, probabilities: Array, classes: Array, counted: Array) -> Array:
        own, other = self.targets(probabilities.shape[1])
        logs = (own - other) * xp.log(xp.maximum(xp.take_along_axis(probabilities, classes, 1), SMALLEST_PROBABILITY))
        if other:
            logs += other * xp.log(xp.maximum(probabilities, SMALLEST_PROBABILITY)).sum(1, keepdims=True)
        return self.weighted(xp, -logs, classes, counted)


class LogLosses(Targeted):
    """Each prediction's cross-entropy, from probabilities and labels."""

    def compute(self, xp: Any, probabilities: Array, labels: Array) -> tuple[Array, Array]:
        probabilities, classes, counted, fault = self.unpack(xp, probabilities, labels)
        return self.losses(xp, probabilities, classes, counted), fault


@dataclass(frozen=True)
class LogLoss(Targeted):
    """The sum of the cross-entropies, over `divisor` or else over the number of labels that count.

    The probabilities are the softmax of the scores, which get the gradient. The third output is the divisor used.
    """

    divisor: float | None

    def compute(self, xp: Any, scores: Array, probabilities: Array, labels: Array) -> tuple[Array, Array, Array]:
        probabilities, classes, counted, fault = self.unpack(xp, probabilities, labels)
        divisor = xp.maximum(counted.sum() if self.divisor is None else xp.asarray(self.divisor), 1)
        return self.losses(xp, probabilities, classes, counted).sum(dtype="float64") / divisor, fault, divisor

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        scores, probabilities, labels = node.inputs
        op = LogLossGradient(self.axis, self.ignore_label, weights=self.weights, smoothing=self.smoothing)
        tape.send(scores, op, dy, probabilities, labels, node.outputs[2])


class LogLossGradient(Targeted):
    def compute(self, xp: Any, dy: Array, probabilities: Array, labels: Array, divisor: Array) -> Array:
        probabilities, classes, counted, _ = self.unpack(xp, probabilities, labels)
        count = probabilities.shape[1]
        own, other = self.targets(count)
        slopes = xp.where(classes == xp.arange(count)[:, None], probabilities - own, probabilities - other)
        return self.weighted(xp, slopes, classes, counted) * (dy / divisor)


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
