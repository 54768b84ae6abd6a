"""Batches, as stretches of a data set's one endless sequence of records, epoch after epoch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from netrun import randomness


class Place(NamedTuple):
    position: int  # records consumed, over all epochs
    key: bytes  # of the next one, in a database


class Share(NamedTuple):
    """One rank's stretch of the batch that all the ranks make together, counted in equal parts."""

    start: int = 0
    parts: int = 1
    total: int = 1
    declared: int = 1  # the parts that the batch in the net's definition has

    def rows(self, declared: int) -> tuple[range, int]:
        """The rank's rows, and the number of everyone's, where the definition has this many."""
        each, rest = divmod(declared, self.declared)
        if rest:  # then they are no batch
            return range(declared), declared
        return range(self.start * each, (self.start + self.parts) * each), self.total * each

    def before(self, own: int) -> int:
        """How many rows the earlier ranks have, where this one has so many."""
        return own * self.start // self.parts


class Batch(NamedTuple):
    arrays: tuple[NDArray[Any], ...]  # each with a row for each sample
    name: Callable[[int], str]  # where a sample came from
    end: Place


class Batcher(Protocol):
    @property
    def size(self) -> int:
        """The number of records in an epoch."""

    def place_at(self, position: int) -> Place: ...

    def make(self, start: Place, count: int, seed: int) -> Batch:
        """What a sample holds depends only on the seed and its position."""


@runtime_checkable
class Keyed(Protocol):
    """A batcher whose places may have keys."""

    def key_after(self, key: bytes, count: int) -> bytes: ...


def skipped(batcher: Batcher, start: Place, count: int) -> Place:
    """The place that is `count` records on. They are not read."""
    if not count:
        return start
    return Place(start.position + count, batcher.key_after(start.key, count) if isinstance(batcher, Keyed) else b"")


def draws(seed: int, position: int, count: int, each: int) -> NDArray[np.uint32]:
    """A row of `each` random numbers for each of `count` records, from `position` on."""
    keys = randomness.draw(np.uint32(seed % 2**32), (position + np.arange(count)).astype(np.uint32))
    return randomness.draw(keys[:, None], np.arange(each, dtype=np.uint32))


@functools.lru_cache(maxsize=8)
def permutation(size: int, *seed: int) -> NDArray[np.intp]:
    return np.argsort(draws(randomness.derive("order", *seed), 0, size, 1)[:, 0])


def epochs(position: int, count: int, size: int) -> Iterator[tuple[int, int, int]]:
    """(epoch, start, stop) for each epoch that `count` records from `position` on reach into."""
    for epoch in range(position // size, (position + count - 1) // size + 1):
        yield epoch, max(position - epoch * size, 0), min(position + count - epoch * size, size)
