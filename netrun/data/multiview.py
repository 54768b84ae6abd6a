"""Shows a net each batch of images several times: at the centre and the corners, and mirrored."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from netrun.data.batches import Batch, Place
from netrun.data.images import ImageBatcher, Stack
from netrun.formats.datasets.targets import Target

CROPS = (0.5, 0.5), (0, 0), (0, 1), (1, 0), (1, 1)  # the share of the spare rows and columns that comes before each


class EveryView:
    """Makes each batch once for every view, the plain centre first.

    A place's key starts with the view, and its position moves on after the last.
    """

    def __init__(self, batcher: ImageBatcher[Any]) -> None:
        self._batcher, self.size = batcher, batcher.size
        self.views = [(*crop, mirrored) for mirrored in (0, 1) for crop in (CROPS if batcher.crop else CROPS[:1])]
        self._load = functools.lru_cache(1)(self._find_and_load)

    def place_at(self, position: int) -> Place:
        return Place(position, b"\0" + self._batcher.place_at(position).key)

    def make(self, start: Place, count: int, seed: int) -> Batch:
        view, key = start.key[0], start.key[1:]
        records, images, labels, next_key = self._load(Place(start.position, key), count, seed)
        slack = np.array([(*image.shape[1:], 0) for image in images]) - self._batcher.crop
        views = (slack * self.views[view] * bool(self._batcher.crop)).astype(np.int32)
        views[:, 2] = self.views[view][2]
        end = Place(start.position, bytes([view + 1]) + key)
        if view + 1 == len(self.views):
            end = Place(start.position + count, b"\0" + next_key)
        return self._batcher.batch(records, images, views, labels, end)

    def _find_and_load(
        self, start: Place, count: int, seed: int
    ) -> tuple[Sequence[Any], Stack, Sequence[Target], bytes]:
        records, next_key = self._batcher.images.find(start, count, seed)
        return records, *self._batcher.load(records), next_key
