"""The scores of a segmenter, which labels each pixel."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array
from netrun.plan.ops.objectives.scores import Labelled


def pixel_counts(xp: Any, predicted: Array, labels: Array, classes: int) -> Array:
    """3 x classes: the pixels that are right, labelled and predicted. Those whose label is no class are left out."""
    predicted, labels = predicted.ravel().astype(int), labels.ravel().astype(int)
    counted = (labels >= 0) & (labels < classes)
    kinds = (labels, counted & (predicted == labels)), (labels, counted), (predicted, counted)
    return xp.stack(
        [xp.bincount(xp.where(kept, kind, classes), minlength=classes + 1)[:classes] for kind, kept in kinds]
    )


def class_ious(xp: Any, counts: Array) -> Array:
    """Each class's intersection over union. NaN for one that is neither labelled nor predicted."""
    right, labelled, predicted = counts
    union = labelled + predicted - right
    return xp.where(union > 0, right / xp.maximum(union, 1), xp.nan)


@dataclass(frozen=True)
class PixelScores(Labelled):
    """The share of pixels that are right, the mean recall of the labelled classes, and the mean IoU of all.

    As in DeepLab, a class that is neither labelled nor predicted has an IoU of 1, and the higher class wins a tie.
    The third output has the `pixel_counts`.
    """

    also_ignored: tuple[int, ...]

    def compute(self, xp: Any, scores: Array, labels: Array) -> tuple[Array, Array, Array]:
        for label in self.also_ignored:
            labels = xp.where(labels == label, self.ignore_label, labels)
        scores, classes, counted, fault = self.unpack(xp, scores, labels)
        count = scores.shape[1]
        counts = pixel_counts(xp, count - 1 - scores[:, ::-1].argmax(1), xp.where(counted, classes, -1), count)
        right, labelled, _ = counts
        recall = (right / xp.maximum(labelled, 1)).sum() / xp.maximum((labelled > 0).sum(), 1)
        ious = class_ious(xp, counts)
        mean_iou = xp.where(xp.isnan(ious), 1, ious).mean()
        return xp.stack([right.sum() / xp.maximum(labelled.sum(), 1), recall, mean_iou]), fault, counts
