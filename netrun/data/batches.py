"""Turns stretches of a database's one sequence of records into cropped batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.data.database import Database
from netrun.errors import DataError, shape_text
from netrun.formats import datum


class Place(NamedTuple):
    position: int  # records consumed, over all epochs
    key: bytes  # of the next one


@dataclass(frozen=True)
class Batch:
    images: NDArray[Any]
    views: NDArray[np.int32]  # (top, left, mirrored) for each image
    labels: NDArray[np.float32]
    keys: list[bytes]
    end: Place


@dataclass(frozen=True)
class Batcher:
    database: Database
    crop: int  # 0 for none
    random_crop: bool
    mirror: bool
    color: bool | None
    shape: tuple[int, ...] | None  # that every record must have, to match a mean image

    def name(self, key: bytes) -> str:
        return f"record {key.decode(errors='backslashreplace')!r} of {self.database.path}"

    def make(self, start: Place, count: int, seed: int, each: Callable[..., Iterable[Any]] = map) -> Batch:
        """`each` is the `map` that decodes the records. An image's draws depend only on the seed and its position."""
        records, next_key = self.database.read(start.key, count)
        keys = [key for key, _ in records]
        images, labels = zip(*each(self._decode, records), strict=True)
        views = self._views(images, start.position, seed)
        if self.crop:
            corners = views[:, :2].tolist()
            images = tuple(
                x[:, i : i + self.crop, j : j + self.crop] for x, (i, j) in zip(images, corners, strict=True)
            )
        for key, image in zip(keys, images, strict=True):
            if image.shape != images[0].shape:
                raise DataError(
                    f"{self.name(key)} is {shape_text(image.shape)}, but others in its batch are "
                    f"{shape_text(images[0].shape)}; give the records one shape, or set crop_size or force_color"
                )
        return Batch(
            np.array(images), views, np.array(labels, np.float32), keys, Place(start.position + count, next_key)
        )

    def _decode(self, record: tuple[bytes, bytes]) -> tuple[datum.Image, int]:
        try:
            image, label = datum.decode(record[1], self.color)
            if self.shape and image.shape != self.shape:
                raise DataError(f"it is {shape_text(image.shape)}, but the mean file is {shape_text(self.shape)}")
            if self.crop and self.crop > min(image.shape[1:]):
                raise DataError(f"it is {shape_text(image.shape)}, too small for a crop_size of {self.crop}")
        except DataError as error:
            raise DataError(f"{self.name(record[0])}: {error}") from None
        return image, label

    def _views(self, images: tuple[datum.Image, ...], position: int, seed: int) -> NDArray[np.int32]:
        views = np.zeros((len(images), 3), np.int32)
        if not (self.crop or self.mirror):
            return views
        positions = (position + np.arange(len(images))).astype(np.uint32)
        keys = randomness.draw(np.uint32(seed % 2**32), positions)
        draws = randomness.draw(keys[:, None], np.arange(3, dtype=np.uint32))
        if self.crop:
            slack = np.array([image.shape[1:] for image in images]) - self.crop
            views[:, :2] = draws[:, :2] % (slack + 1) if self.random_crop else slack // 2
        if self.mirror:
            views[:, 2] = draws[:, 2] & 1
        return views
