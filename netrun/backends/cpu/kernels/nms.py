"""Non-maximum suppression. A host layer calls it, whatever the backend.

Kept boxes are filed by their top left corners in a grid over the image, so a box meets only those near it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends.cpu.jit.compiler import Kernel, inline, pack, unpack
from netrun.backends.cpu.jit.simd import entry, get, put, put_entry
from netrun.backends.cpu.thread_pool import address

SLACK = 1.001  # for the rounding of an overlap


class _Boxes(NamedTuple):
    boxes: int
    classes: int
    links: int  # of a kept box: the one of its class and cell that was kept before, or -1; of the others, -2
    lasts: int  # by class and cell
    offered: int  # this and the next are by class
    thresholds: int
    side: int  # of the grid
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

    Coordinates are shares of the image; boxes beyond it only take longer.
    Each class offers only its first `most_offered`. Its threshold, while above a half, shrinks by `eta` with each.
    """
    count, kinds = len(classes), classes.max(initial=0) + 1
    limits = [count if most is None else most for most in (most_offered, most_kept)]
    links, side = np.full(count, -2, np.int64), 1 + math.isqrt(min(count // kinds, *limits)) // 4
    arrays: list[Any] = [np.ascontiguousarray(boxes, np.float32), np.ascontiguousarray(classes, np.int64), links]
    arrays += np.full(kinds * side**2, -1, np.int64), np.zeros(kinds, np.int64), np.full(kinds, threshold, np.float32)
    arguments = np.frombuffer(pack(_Boxes._make([*map(address, arrays), side, count, *limits, eta])), np.int64)
    _suppress.call(address(arguments))
    return np.flatnonzero(links > -2)


@inline
def _area(box: int) -> Any:
    return (get(box + 2) - get(box)) * (get(box + 3) - get(box + 1))


@inline
def overlap(first: int, second: int) -> Any:
    """The intersection over the union of the boxes at these addresses."""
    width = min(get(first + 2), get(second + 2)) - max(get(first), get(second))
    height = min(get(first + 3), get(second + 3)) - max(get(first + 1), get(second + 1))
    if width > 0 and height > 0:
        return width * height / (_area(first) + _area(second) - width * height)
    return np.float32(0)


@inline
def _cell(p: _Boxes, place: float) -> int:
    return p.side - 1 if place >= 1 else int(np.float64(place) * p.side) if place > 0 else 0


@inline
def _cells_near(p: _Boxes, start: float, stop: float, threshold: float) -> tuple[int, int]:
    """Along one axis: the range of cells in which a box must start to overlap this one by more than the threshold."""
    size = np.float64(stop) - start
    return _cell(p, start - size * (SLACK / threshold - 1)), _cell(p, start + size * (SLACK - threshold)) + 1


@inline
def _is_covered(p: _Boxes, box: int, lasts: int, threshold: float) -> bool:
    left, right = _cells_near(p, get(box), get(box + 2), threshold)
    top, bottom = _cells_near(p, get(box + 1), get(box + 3), threshold)
    for row in range(top, bottom):
        for column in range(left, right):
            other = entry(lasts + row * p.side + column)
            while other >= 0:
                if overlap(box, p.boxes + 4 * other) > threshold:
                    return True
                other = entry(p.links + other)
    return False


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
        corners, lasts, threshold = p.boxes + 4 * box, p.lasts + kind * p.side * p.side, get(p.thresholds + kind)
        if not _is_covered(p, corners, lasts, threshold):
            last = lasts + _cell(p, get(corners + 1)) * p.side + _cell(p, get(corners))
            put_entry(p.links + box, entry(last))
            put_entry(last, box)
            put(p.thresholds + kind, threshold * p.eta if threshold > 0.5 else threshold)
            kept += 1
