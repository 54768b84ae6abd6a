"""Packs values into one arena, reusing the space of those that are no longer needed."""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence

from netrun.plan.graph import Node, Value

ALIGNMENT = 256  # bytes; whole cache lines, and what cuDNN's fastest kernels ask for


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(
    nodes: Sequence[Node], lasting: Iterable[Value], external: Collection[Value], size_of: Callable[[Value], int]
) -> tuple[dict[Value, int], int]:
    """Each value's offset in bytes, and the arena's size.

    `lasting` values keep their space for good; `external` ones are stored elsewhere.
    """
    offsets: dict[Value, int] = {}
    space = _Space()
    for value in lasting:
        if value not in external and value not in offsets:
            offsets[value] = space.take(aligned(size_of(value)))
    last_use = {
        value: node
        for node in nodes
        for value in (*node.reads(), *node.writes())
        if value not in offsets and value not in external
    }
    for node in nodes:
        for value in node.writes():
            if value in last_use and value not in offsets:
                offsets[value] = space.take(aligned(size_of(value)))
        for value in dict.fromkeys((*node.reads(), *node.writes())):
            if last_use.get(value) is node:
                space.release(offsets[value], aligned(size_of(value)))
    return offsets, space.end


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
