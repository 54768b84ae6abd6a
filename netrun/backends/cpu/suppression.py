"""Non-maximum suppression. A host layer calls it, whatever the backend."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends.cpu.compiler import Kernel, inline, pack, unpack
from netrun.backends.cpu.pool import address
from netrun.backends.cpu.simd import entry, get, put, put_entry


class _Boxes(NamedTuple):
    boxes: int
    classes: int
    links: int  # of a kept box: the one of its class that was kept before, or -1; of the others, -2
    lasts: int  # this and the next two are by class
    offered: int
    thresholds: int
    total: int
    most_offered: int
    most_kept: int
    eta: float


def suppress(
    boxes: NDArray[Any],
    classes: NDArray[Any],
    threshold: float,
    eta: float = 1,
    most_offered: int | None = None,
    most_kept: int | None = None,
) -> NDArray[np.intp]:
    """The indices of the boxes, given best first, that overlap no kept box of their class by more than `threshold`.

    Each class offers only its first `most_offered`. Its threshold, while above a half, shrinks by `eta` with each.
    """
    count, kinds = len(classes), classes.max(initial=0) + 1
    links = np.full(count, -2, np.int64)
    arrays: list[Any] = [np.ascontiguousarray(boxes, np.float32), np.ascontiguousarray(classes, np.int64), links]
    arrays += np.full(kinds, -1, np.int64), np.zeros(kinds, np.int64), np.full(kinds, threshold, np.float32)
    limits = (count if most is None else most for most in (most_offered, most_kept))
    arguments = np.frombuffer(pack(_Boxes._make([*map(address, arrays), count, *limits, eta])), np.int64)
    _suppress.call(address(arguments))
    return np.flatnonzero(links > -2)


@inline
def _area(box: int) -> Any:
    return (get(box + 2) - get(box)) * (get(box + 3) - get(box + 1))


@inline
def _overlaps(first: int, second: int, threshold: float) -> bool:
    width = min(get(first + 2), get(second + 2)) - max(get(first), get(second))
    height = min(get(first + 3), get(second + 3)) - max(get(first + 1), get(second + 1))
    return width > 0 and height > 0 and width * height / (_area(first) + _area(second) - width * height) > threshold


@Kernel
def _suppress(arguments: int) -> None:
    p, kept = unpack(_Boxes, arguments), 0
    for box in range(p.total):
        kind = entry(p.classes + box)
        if kept == p.most_kept:
            return
        if entry(p.offered + kind) == p.most_offered:
            continue
        put_entry(p.offered + kind, entry(p.offered + kind) + 1)
        other, threshold = entry(p.lasts + kind), get(p.thresholds + kind)
        while other >= 0 and not _overlaps(p.boxes + 4 * box, p.boxes + 4 * other, threshold):
            other = entry(p.links + other)
        if other < 0:
            put_entry(p.links + box, entry(p.lasts + kind))
            put_entry(p.lasts + kind, box)
            put(p.thresholds + kind, threshold * p.eta if threshold > 0.5 else threshold)
            kept += 1
