"""Packs values into one arena, reusing the space of those that are no longer needed."""

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from netrun.plan.graph import Node, Value

ALIGNMENT = 256  # bytes; whole cache lines, and what cuDNN's fastest kernels ask for


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(
    nodes: Sequence[Node],
    lasting: Iterable[Value],
    external: Collection[Value],
    views: Mapping[Value, Value],
    size_of: Callable[[Value], int],
) -> tuple[dict[Value, int], int]:
    """Each value's offset in bytes, and the arena's size.

    `lasting` values keep their space for good; `external` ones are stored elsewhere; `views` lie where others do.
    """
    offsets: dict[Value, int] = {}
    space = _Space()

    def owners(values: Iterable[Value]) -> list[Value]:
        return [*dict.fromkeys(views.get(value, value) for value in values if value not in external)]

    for value in owners(lasting):
        offsets[value] = space.take(aligned(size_of(value)))
    used = [owners((*node.reads(), *node.writes())) for node in nodes]
    last_use = {value: index for index, values in enumerate(used) for value in values if value not in offsets}
    for index, values in enumerate(used):
        for value in values:
            if value not in offsets:
                offsets[value] = space.take(aligned(size_of(value)))
        for value in values:
            if last_use.get(value) == index:
                space.release(offsets[value], aligned(size_of(value)))
    return offsets | {view: offsets[value] for view, value in views.items() if value in offsets}, space.end


class _Space:
    """A best-fit allocator."""

    def __init__(self) -> None:
        self.end = 0
        # The gaps, which are never adjacent.
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted
        self._stops: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by stop

    def take(self, size: int) -> int:
        if (index := bisect.bisect(self._by_size, (size, -1))) < len(self._by_size):
            start = self._by_size[index][1]
            self.release(start + size, self._close(start) - start - size)
            return start
        if (start := self._starts.get(self.end, self.end)) < self.end:
            self._close(start)
        self.end = start + size
        return start

    def release(self, start: int, size: int) -> None:
        if not size:
            return
        stop = start + size
        if stop in self._stops:
            stop = self._close(stop)
        if start in self._starts:
            self._close(start := self._starts[start])
        self._stops[start], self._starts[stop] = stop, start
        bisect.insort(self._by_size, (stop - start, start))

    def _close(self, start: int) -> int:
        """Remove the gap that starts here, and return its stop."""
        stop = self._stops.pop(start)
        del self._starts[stop], self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]
        return stop
