"""Pascal VOC's score of a detector: which detections are right, and each class's average precision."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.plan.ops.objectives.boxes import CLASS, CORNERS, DIFFICULT, IMAGE, overlaps

AP_VERSIONS = "11point", "MaxIntegral", "Integral"


def match_detections(
    found: NDArray[Any],
    truths: NDArray[Any],
    classes: Iterable[int],
    threshold: float = 0.5,
    count_difficult: bool = True,
) -> NDArray[np.float32]:
    """The verdicts on DetectionOutput's rows, given AnnotatedData's.

    They are (-1, class, number of true boxes, -1, -1) for each class, then (image, class, score, hit, miss) for each
    detection. Of those that overlap a true box of their class most, and by `threshold` or more, the best is a hit.
    Unless difficult boxes count, what overlaps one of them is neither a hit nor a miss.
    """
    found, truths = found.reshape(-1, 7), truths.reshape(-1, 8)
    found, truths = found[found[:, CLASS] >= 0], truths[truths[:, IMAGE] >= 0]
    found = found[np.lexsort((-found[:, 2], found[:, CLASS], found[:, IMAGE]))]
    counted = count_difficult | (truths[:, DIFFICULT] == 0)
    hits, misses = np.zeros(len(found), bool), np.ones(len(found), bool)
    for image in np.unique(truths[:, IMAGE]):
        own, true = (np.flatnonzero(rows[:, IMAGE] == image) for rows in (found, truths))
        alike = found[own, None, CLASS] == truths[true, CLASS]
        table = overlaps(np, found[own, None, CORNERS], truths[true, CORNERS]) * alike
        near = table.max(1) >= threshold
        own, nearest = own[near], true[table.argmax(1)[near]]
        hits[own[np.unique(nearest, return_index=True)[1]]] = True
        hits[own] &= counted[nearest]
        misses[own] = counted[nearest] & ~hits[own]
    totals = [(-1, kind, np.count_nonzero(truths[counted, CLASS] == kind), -1, -1) for kind in classes]
    return np.concatenate([np.array(totals).reshape(-1, 5), np.column_stack([found[:, :3], hits, misses])], dtype="f")


def average_precisions(verdicts: NDArray[Any], version: str = "MaxIntegral") -> dict[int, float]:
    """Each class's area under precision against recall, from the verdicts of all batches. NaN if it has no true box.

    "Integral" is the plain area. "MaxIntegral" (VOC 2012) first raises each precision to the best at that recall or
    more, and "11point" (VOC 2007) is the mean of those at the recalls 0, 0.1, ... 1.
    """
    totals = verdicts[verdicts[:, IMAGE] == -1]
    judged = verdicts[(verdicts[:, IMAGE] != -1) & verdicts[:, 3:].any(1)]
    judged = judged[np.argsort(-judged[:, 2], kind="stable")]
    return {
        int(kind): _area(
            judged[judged[:, CLASS] == kind, 3] > 0, int(totals[totals[:, CLASS] == kind, 2].sum()), version
        )
        for kind in np.unique(totals[:, CLASS])
    }


def _area(hits: NDArray[np.bool_], true_boxes: int, version: str) -> float:
    if not true_boxes:
        return np.nan
    precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
    if version != "Integral":
        precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    if version == "11point":  # SSD's recalls are floats, and so 7 of 10 falls just short of 0.7
        recalls = (hits.cumsum() / true_boxes).astype(np.float32)
        return float(np.append(precisions, 0)[np.searchsorted(recalls, np.arange(11) / 10)].mean())
    return float(precisions[hits].sum() / true_boxes)
