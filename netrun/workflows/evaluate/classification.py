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

RANKS = 1, 5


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

    def __init__(self, head: Head) -> None:
        self.head, self.classes = head, 0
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
        self.classes = scores.shape[1]
        labels, counted, _ = ops.Labelled(1, self.head.ignore_label).classes(np, labels, self.classes)
        rows, labels = scores.swapaxes(1, 2).reshape(-1, self.classes)[counted], labels[counted]
        for rank in RANKS:
            share = ops.Accuracy(1, None, rank).compute(np, rows, labels)[0] if len(rows) else 0
            self._hits[rank] += round(share * len(rows))
        predicted = self.classes - 1 - rows[:, ::-1].argmax(1)
        codes, counts = np.unique(labels * self.classes + predicted, return_counts=True)
        self.pairs.update(
            {divmod(code, self.classes): n for code, n in zip(codes.tolist(), counts.tolist(), strict=True)}
        )

    @property
    def accuracies(self) -> dict[int, float]:
        """By rank: top-1 and, where there are more than five classes, top-5."""
        total = self.pairs.total()
        return {rank: self._hits[rank] / total for rank in RANKS if total and rank < self.classes}

    def matrix(self) -> NDArray[np.int64]:
        """A row for each label, and a column for each prediction."""
        matrix = np.zeros((self.classes, self.classes), np.int64)
        for pair, count in self.pairs.items():
            matrix[pair] = count
        return matrix
