"""The losses other than the softmax's."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.linear import around
from netrun.plan.ops.objectives.scores import SMALLEST_PROBABILITY, Labelled

SMALLEST_LIKELIHOOD = 1e-20  # Caffe's floor under these losses' logarithms


@dataclass(frozen=True)
class _CrossEntropy(Op):
    ignore_label: int | None
    divisor: float | None  # None for the number of targets that are not ignored

    def mean(self, xp: Any, terms: Array, targets: Array) -> Array:
        """Each term's part of the mean."""
        counted = targets.size
        if self.ignore_label is not None:
            kept = xp.trunc(targets) != self.ignore_label
            terms, counted = xp.where(kept, terms, 0), kept.sum()
        return terms / xp.maximum(xp.asarray(counted if self.divisor is None else self.divisor), 1).astype(terms.dtype)


class SigmoidCrossEntropy(_CrossEntropy):
    """The mean of -t * log(sigmoid(x)) - (1 - t) * log(1 - sigmoid(x))"""

    def compute(self, xp: Any, x: Array, targets: Array) -> Array:
        terms = xp.maximum(x, 0) - x * targets + xp.log1p(xp.exp(-abs(x)))
        return self.mean(xp, terms, targets).sum(dtype="float64")

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], SigmoidCrossEntropyGradient(self.ignore_label, self.divisor), dy, *node.inputs)


class SigmoidCrossEntropyGradient(_CrossEntropy):
    def compute(self, xp: Any, dy: Array, x: Array, targets: Array) -> Array:
        return self.mean(xp, dy / (1 + xp.exp(-x)) - dy * targets, targets)


@dataclass(frozen=True)
class _Contrastive(Op):
    margin: float
    legacy: bool


class Contrastive(_Contrastive):
    """From each pair's squared distance d: d if it is similar, else max(margin - sqrt(d), 0)**2.

    The legacy form has max(margin - d, 0) instead.
    """

    def compute(self, xp: Any, squares: Array, similar: Array) -> Array:
        gap = xp.maximum(self.margin - (squares if self.legacy else xp.sqrt(squares)), 0)
        return xp.where(xp.trunc(similar.ravel()) != 0, squares, gap if self.legacy else gap * gap)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], ContrastiveGradient(self.margin, self.legacy), dy, *node.inputs)


class ContrastiveGradient(_Contrastive):
    def compute(self, xp: Any, dy: Array, squares: Array, similar: Array) -> Array:
        distance = squares if self.legacy else xp.sqrt(squares)
        slope = -1 if self.legacy else (distance - self.margin) / (distance + 1e-4)  # Caffe's guard for equal pairs
        return dy * xp.where(xp.trunc(similar.ravel()) != 0, 1, xp.where(distance < self.margin, slope, 0))


class NegateLabelled(Labelled):
    """Rows of scores, with each one's labelled score negated."""

    def compute(self, xp: Any, scores: Array, labels: Array) -> tuple[Array, Array]:
        classes, _, fault = self.classes(xp, labels, scores.shape[1])
        result = scores.copy()
        result[xp.arange(len(scores)), classes] *= -1
        return result, fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], self, dy, node.inputs[1])


class MultinomialLoss(Labelled):
    """The mean of -log(probability of the label), from rows of probabilities."""

    def compute(self, xp: Any, probabilities: Array, labels: Array) -> tuple[Array, Array]:
        classes, _, fault = self.classes(xp, labels, probabilities.shape[1])
        return -xp.log(xp.maximum(probabilities[xp.arange(len(classes)), classes], SMALLEST_LIKELIHOOD)).mean(), fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], MultinomialLossGradient(self.axis, None), dy, *node.inputs)


class MultinomialLossGradient(Labelled):
    def compute(self, xp: Any, dy: Array, probabilities: Array, labels: Array) -> Array:
        classes, _, _ = self.classes(xp, labels, probabilities.shape[1])
        at, result = (xp.arange(len(classes)), classes), xp.zeros(probabilities.shape, probabilities.dtype)
        result[at] = -dy / len(classes) / xp.maximum(probabilities[at], SMALLEST_LIKELIHOOD)
        return result


@dataclass(frozen=True)
class _Infogain(Labelled):
    divisor: float | None

    def gains(self, xp: Any, probabilities: Array, matrix: Array, labels: Array) -> tuple[Array, Array, Array]:
        """The probabilities and their weights in the loss, as outer x inner x classes, and the fault."""
        outer, count, inner = around(probabilities.shape, self.axis, self.axis + 1)
        classes, counted, fault = self.classes(xp, labels, count)
        divisor = xp.maximum(counted.sum() if self.divisor is None else xp.asarray(self.divisor), 1)
        weights = matrix.reshape(count, count)[classes] * (counted / divisor).astype(matrix.dtype)[:, None]
        return probabilities.reshape(outer, count, inner).swapaxes(1, 2), weights.reshape(outer, inner, count), fault


class InfogainLoss(_Infogain):
    """The mean of -matrix[label] . log(probabilities), which are the softmax of the scores. Those get the gradient."""

    def compute(
        self, xp: Any, scores: Array, probabilities: Array, matrix: Array, labels: Array
    ) -> tuple[Array, Array]:
        probabilities, weights, fault = self.gains(xp, probabilities, matrix, labels)
        return -(weights * xp.log(xp.maximum(probabilities, SMALLEST_LIKELIHOOD))).sum(dtype="float64"), fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(
            node.inputs[0], InfogainLossGradient(self.axis, self.ignore_label, self.divisor), dy, *node.inputs[1:]
        )


class InfogainLossGradient(_Infogain):
    def compute(self, xp: Any, dy: Array, probabilities: Array, matrix: Array, labels: Array) -> Array:
        probabilities, weights, _ = self.gains(xp, probabilities, matrix, labels)
        return ((probabilities * weights.sum(2, keepdims=True) - weights) * dy).swapaxes(1, 2)


@dataclass(frozen=True)
class _Focal(Labelled):
    divisor: float | None
    alpha: float
    gamma: float

    def terms(self, xp: Any, probabilities: Array, classes: Array, counted: Array) -> tuple[Array, Array, Array]:
        """For each label: its probability p, log(p), and the factor of -log(p) in the loss."""
        own = xp.take_along_axis(probabilities, classes, 1)
        divisor = xp.maximum(counted.sum() if self.divisor is None else xp.asarray(self.divisor), 1)
        factors = (counted / divisor).astype(own.dtype) * self.alpha * xp.maximum(1 - own, 0) ** self.gamma
        return own, xp.log(xp.maximum(own, SMALLEST_PROBABILITY)), factors


class FocalLoss(_Focal):
    """The mean of -alpha * (1 - p)**gamma * log(p), where p is the label's probability. The scores get the gradient."""

    def compute(self, xp: Any, scores: Array, probabilities: Array, labels: Array) -> tuple[Array, Array]:
        probabilities, classes, counted, fault = self.unpack(xp, probabilities, labels)
        _, logs, factors = self.terms(xp, probabilities, classes, counted)
        return -(factors * logs).sum(dtype="float64"), fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        op = FocalLossGradient(self.axis, self.ignore_label, self.divisor, self.alpha, self.gamma)
        tape.send(node.inputs[0], op, dy, *node.inputs[1:])


class FocalLossGradient(_Focal):
    def compute(self, xp: Any, dy: Array, probabilities: Array, labels: Array) -> Array:
        probabilities, classes, counted, _ = self.unpack(xp, probabilities, labels)
        own, logs, factors = self.terms(xp, probabilities, classes, counted)
        factors *= dy * (1 - self.gamma * own * logs / xp.where(own < 1, 1 - own, 1))
        return (probabilities - (classes == xp.arange(probabilities.shape[1])[:, None])) * factors
