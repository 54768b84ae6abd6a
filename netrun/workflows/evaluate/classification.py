"""Counts a classifier's hits and mistakes, for `netrun test`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.formats.schema import Message
from netrun.layer_types import Role, type_of
from netrun.layer_types.losses import judge_of
from netrun.plan import ops
from netrun.plan.ops.linear import around

FEW = 5  # of the best classes, among which a label counts for the second accuracy


@dataclass(frozen=True)
class Head:
    """Where a net has its class scores and their labels."""

    scores: str
    labels: str
    axis: int | None  # None if all of a sample's values are classes
    ignore_label: int | None
    normalised: bool  # whether the scores are probabilities already


def find_head(layers: Sequence[Message]) -> Head | None:
    """What the last Accuracy layer judges or, without one, the last loss over classes."""
    judges = [
        judge
        for at, judge in enumerate(map(judge_of, layers))
        if judge.scores_classes and len(judge.definition.bottom) > 1
        if not any(top in judge.definition.bottom[:2] for later in layers[at + 1 :] for top in later.top)
    ]
    for judge in reversed([judge for judge in judges if judge.role is Role.SCORE] or judges):
        scores, labels = judge.definition.bottom[:2]
        normalised = any([type_of(spec).gives_probabilities for spec in layers if scores in spec.top][-1:])
        return Head(scores, labels, judge.class_axis, judge.ignore_label, normalised)
    return None


class Tally:
    """Counts of hits and mistakes, with ties broken as the Accuracy layer breaks them."""

    def __init__(self, head: Head, classes: int = 0) -> None:
        self.head, self.classes, self.by_pixel = head, classes, False
        self.pairs = Counter[tuple[int, int]]()  # by label and prediction
        self._hits = Counter[int]()

    def add(self, views: Sequence[NDArray[Any]], labels: NDArray[Any]) -> None:
        """The scores of one batch. Several views of it vote with their probabilities."""
        shape, axis = views[0].shape, self.head.axis
        span = (1, len(shape)) if axis is None else (axis % len(shape), axis % len(shape) + 1)
        scores, *others = (view.reshape(around(shape, *span)) for view in views)
        if others:
            scores = np.sum(
                [x if self.head.normalised else ops.Softmax(1).compute(np, x) for x in (scores, *others)], 0
            )
        self.classes, self.by_pixel = scores.shape[1], len(shape) > 3 and span == (1, 2) and scores.shape[2] > 1
        labels, counted, _ = ops.Labelled(1, self.head.ignore_label).classes(np, labels, self.classes)
        rows, labels = scores.swapaxes(1, 2).reshape(-1, self.classes)[counted], labels[counted]
        if len(rows) and self.classes > FEW and not self.by_pixel:
            self._hits[FEW] += round(ops.Accuracy(1, None, FEW).compute(np, rows, labels)[0] * len(rows))
        self._count(labels, self.classes - 1 - rows[:, ::-1].argmax(1))

    def add_mask(self, predicted: NDArray[Any], labels: NDArray[Any]) -> None:
        """The class of each of an image's pixels. A label that is no class is left out."""
        counted, self.by_pixel = (labels < self.classes) & (labels != self.head.ignore_label), True
        self._count(labels[counted].astype(int), predicted[counted])

    def _count(self, labels: NDArray[Any], predicted: NDArray[Any]) -> None:
        codes, counts = np.unique(labels * self.classes + predicted, return_counts=True)
        self.pairs.update(
            {divmod(code, self.classes): n for code, n in zip(codes.tolist(), counts.tolist(), strict=True)}
        )

    @property
    def accuracies(self) -> dict[int, float]:
        """By rank: top-1 and, for whole images of more than five classes, top-5."""
        total, hits = self.pairs.total(), {1: int(self.counts()[0].sum()), **self._hits}
        return {rank: count / total for rank, count in hits.items() if total and rank < self.classes}

    def counts(self) -> NDArray[np.int64]:
        """3 x classes: how often each is rightly predicted, is the label, and is predicted."""
        counts = np.zeros((3, self.classes), np.int64)
        for (label, predicted), count in self.pairs.items():
            counts[[0, 1, 2], [label, label, predicted]] += count * (label == predicted), count, count
        return counts

    def matrix(self) -> NDArray[np.int64]:
        """A row for each label, and a column for each prediction."""
        matrix = np.zeros((self.classes, self.classes), np.int64)
        for pair, count in self.pairs.items():
            matrix[pair] = count
        return matrix
