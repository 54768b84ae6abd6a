"""Packs values into one arena, reusing the space of those that are no longer needed."""

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from netrun.plan.graph import Node, Value

ALIGNMENT = 256  # bytes; whole cache lines, and what cuDNN's fastest kernels ask for

Event = tuple[Value, int, bool]  # a value, its size, and whether its life begins or ends


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(
    nodes: Sequence[Node],
    lasting: Iterable[Value],
    external: Collection[Value],
    views: Mapping[Value, Value],
    size_of: Callable[[Value], int],
    most_centred: int = 0,
) -> tuple[dict[Value, int], int]:
    """Each value's offset in bytes, and the arena's size.

    `lasting` values keep their space for good; `external` ones are stored elsewhere; `views` lie where others do.
    Those of up to `most_centred` bytes share their middle with others that take turns in their space; see `_centred`.
    """
    offsets: dict[Value, int] = {}
    space = _Space()

    def owners(values: Iterable[Value]) -> list[Value]:
        return [*dict.fromkeys(views.get(value, value) for value in values if value not in external)]

    for value in owners(lasting):
        offsets[value] = space.take(aligned(size_of(value)))
    used = [owners((*node.reads(), *node.writes())) for node in nodes]
    last_use = {value: index for index, values in enumerate(used) for value in values if value not in offsets}
    sizes = {value: aligned(size_of(value)) for value in last_use}
    events: list[Event] = []
    for index, values in enumerate(used):
        events += ((value, sizes.pop(value), True) for value in values if value in sizes)
        events += ((value, aligned(size_of(value)), False) for value in values if last_use.get(value) == index)
    offsets |= _centred([event for event in events if 0 < event[1] <= most_centred], space)
    offsets |= _packed([event for event in events if not 0 < event[1] <= most_centred], space)
    return offsets | {view: offsets[value] for view, value in views.items() if value in offsets}, space.end


def _packed(events: Sequence[Event], space: "_Space") -> dict[Value, int]:
    offsets: dict[Value, int] = {}
    for value, size, begins in events:
        if begins:
            offsets[value] = space.take(size)
        else:
            space.release(offsets[value], size)
    return offsets


def _centred(events: Sequence[Event], space: "_Space") -> dict[Value, int]:
    """Each value lies in the middle of a slot: the last to come free that is large enough, or else the largest, grown.

    The first half of the threads write the first half of each image. So they keep to their own memory, and need not
    take it from the caches of the others, which may be on another chip.
    """
    rooms: list[int] = []
    free: list[int] = []
    homes: dict[Value, tuple[int, int]] = {}
    for value, size, begins in events:
        if not begins:
            free.append(homes[value][0])
            continue
        if not free:
            free.append(len(rooms))
            rooms.append(0)
        free.remove(slot := max(reversed(free), key=lambda slot: min(rooms[slot], size)))
        rooms[slot], homes[value] = max(rooms[slot], size), (slot, size)
    starts = [*map(space.take, rooms)]
    return {value: starts[slot] + aligned((rooms[slot] - size) // 2) for value, (slot, size) in homes.items()}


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
