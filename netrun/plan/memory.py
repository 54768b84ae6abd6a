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
        self._gaps: list[tuple[int, int]] = []  # (start, stop), sorted and never adjacent

    def take(self, size: int) -> int:
        fitting = [(stop - start, index) for index, (start, stop) in enumerate(self._gaps) if stop - start >= size]
        if fitting:
            start, stop = self._gaps.pop(min(fitting)[1])
            self.release(start + size, stop - start - size)
        else:
            start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.end else self.end
            self.end = start + size
        return start

    def release(self, start: int, size: int) -> None:
        if not size:
            return
        stop, index = start + size, bisect.bisect(self._gaps, (start, 0))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, stop))
