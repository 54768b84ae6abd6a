"""Connectionist temporal classification (CTC): reading a text off a class for each step, with blanks between.

Scores are steps x samples x classes. Texts are samples x places, padded with -1.
"""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.linear import BroadcastScale
from netrun.plan.ops.objectives.scores import SMALLEST_PROBABILITY, Labelled
from netrun.plan.ops.scatter import add_to_rows

_NEVER = -1e30  # the logarithm of no chance, kept finite so that differences of it are numbers


def _packed(xp: Any, texts: Array, kept: Array) -> Array:
    """The kept values of each row, followed by -1."""
    result = xp.full((len(texts), texts.shape[1] + 1), -1)
    result[xp.arange(len(texts))[:, None], xp.where(kept, kept.cumsum(1), 0)] = texts
    return result[:, 1:]


@dataclass(frozen=True)
class CTCLoss(Labelled):
    """The mean of -log(the probability of a sample's text), with labels that are `blank` or -1 left out.

    The probabilities are the softmax of the scores. As in warp-ctc, a text that is too long for the steps costs
    nothing, and the scores' gradient, which is the third output, is that of the sum over the samples.
    """

    blank: int

    def compute(self, xp: Any, scores: Array, probabilities: Array, labels: Array) -> tuple[Array, Array, Array]:
        steps, samples, count = probabilities.shape
        classes, counted, fault = self.classes(xp, labels, count)
        texts = _packed(xp, classes.reshape(samples, -1), (counted & (classes != self.blank)).reshape(samples, -1))
        # A path goes through the text's states: a blank, its first label, a blank... and a last blank.
        states = xp.full((samples, 2 * texts.shape[1] + 1), self.blank)
        states[:, 1::2] = xp.where(texts < 0, self.blank, texts)
        places, last = xp.arange(states.shape[1]), 2 * (texts >= 0).sum(1, keepdims=True)
        cells = (xp.arange(steps * samples) * count).reshape(steps, samples, 1) + states
        chances = xp.maximum(probabilities.ravel()[cells], SMALLEST_PROBABILITY).astype("float64")
        logs = xp.where(places <= last, xp.log(chances), _NEVER)
        before = _reaching(xp, logs, states, places <= 1)
        after = _reaching(xp, logs[::-1, :, ::-1], states[:, ::-1], (places >= last - 1)[:, ::-1])[::-1, :, ::-1]
        through = before + logs + after
        peak = through[0].max(1, keepdims=True)
        total, possible = peak + xp.log(xp.exp(through[0] - peak).sum(1, keepdims=True)), peak > _NEVER / 2
        gradient = (probabilities * possible).ravel()
        shares = xp.exp(through - xp.where(possible, total, 0)).astype(gradient.dtype)
        add_to_rows(xp, gradient, cells.ravel(), -shares.ravel())
        return -xp.where(possible, total, 0).mean(), fault, gradient

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], BroadcastScale((1, 1, node.inputs[0].size)), node.outputs[2], dy, None)


def _reaching(xp: Any, logs: Array, states: Array, starts: Array) -> Array:
    """For each step and state, the logarithm of the chance of all paths that lead there, without its own."""
    result = xp.empty(logs.shape)
    result[0] = xp.where(starts, 0, _NEVER)
    skips = xp.where(states[:, 2:] != states[:, :-2], 0, _NEVER)  # a blank is needed only between equal labels
    for step in range(1, len(logs)):
        result[step] = earlier = result[step - 1] + logs[step - 1]
        result[step, :, 1:] = xp.logaddexp(earlier[:, 1:], earlier[:, :-1])
        result[step, :, 2:] = xp.logaddexp(result[step, :, 2:], earlier[:, :-2] + skips)
    return result


@dataclass(frozen=True)
class BestPath(Op):
    """The text of each step's first best class, without blanks and, with `merge`, without a step's repeats."""

    blank: int
    merge: bool = True

    def output_shape(self, *inputs: Value) -> Shape:
        return inputs[0].shape[1], inputs[0].shape[0]

    def compute(self, xp: Any, scores: Array) -> Array:
        best = scores.argmax(2).T
        kept = best != self.blank
        if self.merge:
            kept[:, 1:] &= best[:, 1:] != best[:, :-1]
        return _packed(xp, best, kept)


@dataclass(frozen=True)
class TextAccuracy(Op):
    """Two means over texts and their labels: of 1 - the edit distance over the longer's length, and of being equal."""

    blank: int

    def output_shape(self, *inputs: Value) -> Shape:
        return (2,)

    def compute(self, xp: Any, texts: Array, labels: Array) -> Array:
        labels = xp.rint(labels).reshape(len(texts), -1)
        labels = _packed(xp, labels, (labels >= 0) & (labels != self.blank))
        found, wanted = (texts >= 0).sum(1), (labels >= 0).sum(1)
        row = [xp.full(len(texts), j) for j in range(labels.shape[1] + 1)]  # the distances to each start of the labels
        for letters in texts.T:
            below = [row[0] + 1]
            for j, label in enumerate(labels.T):
                below.append(xp.minimum(xp.minimum(below[j], row[j + 1]) + 1, row[j] + (letters != label)))
            row = [xp.where(letters >= 0, new, old) for new, old in zip(below, row, strict=True)]
        distances = xp.stack(row)[wanted, xp.arange(len(texts))]
        longer = xp.maximum(xp.maximum(found, wanted), 1)
        return xp.stack([1 - (distances / longer).mean(), (distances == 0).mean()])
