"""A data set is one endless sequence of records, epoch after epoch, and a batch is a stretch of it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from netrun import randomness


class Place(NamedTuple):
    position: int  # records consumed, over all epochs
    key: bytes  # of the next one, in a database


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
