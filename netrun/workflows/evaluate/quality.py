"""A model's score as one figure, and each class's part in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.formats.datasets.class_names import BACKGROUND, is_background
from netrun.layer_types.forks.detectors.average_precision import average_precisions
from netrun.plan.ops.objectives.segmentation import class_ious
from netrun.workflows.evaluate.classification import Tally
from netrun.workflows.presentation.text import printable, table

AP_VERSION = "MaxIntegral"  # that of Pascal VOC since 2010


class ClassQuality(NamedTuple):
    number: int
    name: str
    value: float
    count: int  # type: ignore[assignment]  # of its images, true boxes or pixels


@dataclass(frozen=True)
class Quality:
    """As text, it is the name and the value. Values run from 0 to 1."""

    name: str
    value: float
    classes: list[ClassQuality]  # those that have a value
    headings: tuple[str, str]  # of a class's value and count

    def __str__(self) -> str:
        return f"{self.name}: {self.value:.2%}"

    def worst(self, count: int) -> list[ClassQuality]:
        return sorted(self.classes, key=lambda each: each.value)[:count]

    def table(self, classes: Sequence[ClassQuality] | None = None) -> str:
        """A line for each of these classes, by default for all."""
        shown = self.classes if classes is None else classes
        rows = [(printable(each.name), f"{each.value:.2%}", f"{each.count:,}") for each in shown]
        return table([("class", *self.headings), *rows], left=1)


def of_tally(tally: Tally, names: Sequence[str]) -> Quality:
    """The accuracy of a classifier, or the mean intersection over union of a segmenter."""
    right, labelled, _ = counts = tally.counts()
    if tally.by_pixel:
        ious = {number: iou for number, iou in enumerate(class_ious(np, counts)) if number != tally.head.ignore_label}
        return _mean("Mean IoU", _classes(ious, dict(enumerate(labelled)), names), ("IoU", "pixels"))
    recalls = {number: right[number] / labelled[number] for number in np.flatnonzero(labelled).tolist()}
    classes = _classes(recalls, dict(enumerate(labelled)), names)
    return Quality("Top-1 accuracy", float(right.sum() / max(labelled.sum(), 1)), classes, ("right", "images"))


def of_verdicts(verdicts: Sequence[NDArray[Any]], version: str, names: Sequence[str]) -> Quality:
    """The mean average precision of a detector, over the classes that have true boxes. See `match_detections`."""
    rows = np.concatenate([each.reshape(-1, 5) for each in verdicts])
    totals = rows[rows[:, 0] == -1]
    counts = dict(enumerate(np.bincount(totals[:, 1].astype(int), totals[:, 2])))
    precisions = average_precisions(rows, version)
    if names and len(names) == len(precisions) and 0 not in precisions and not is_background(names[0]):
        names = [BACKGROUND, *names]
    return _mean("mAP", _classes(precisions, counts, names), ("AP", "boxes"))


def _classes(values: dict[int, float], counts: dict[int, Any], names: Sequence[str]) -> list[ClassQuality]:
    known = dict(enumerate(names))
    return [
        ClassQuality(number, known.get(number) or f"class {number}", float(value), int(counts[number]))
        for number, value in values.items()
        if not np.isnan(value)
    ]


def _mean(name: str, classes: list[ClassQuality], headings: tuple[str, str]) -> Quality:
    return Quality(name, sum(each.value for each in classes) / max(len(classes), 1), classes, headings)
