"""Turns labelled images, from wherever they come, into cropped batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from netrun.backends import staging
from netrun.data import threads
from netrun.data.batches import Batch, Place, draws, epochs, permutation
from netrun.data.samples import stack_targets
from netrun.errors import DataError, shape_text
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.targets import Sample, Target

Record = TypeVar("Record")
Item = TypeVar("Item")
Result = TypeVar("Result")
Stack = Sequence[Image] | NDArray[Any]

FEW_VALUES = 2**13  # an image with no more is decoded in less time than a thread takes to get its turn


class Images(Protocol[Record]):
    """A set of labelled images, whose records are found in order and may then be loaded on several threads."""

    one_by_one: bool  # whether loading is worth those threads, as it is for encoded or large records
    spatial: bool = False  # whether its targets are boxes or masks, which must move with their images

    @property
    def size(self) -> int: ...

    def place_at(self, position: int) -> Place:
        return Place(position, b"")

    def key_after(self, key: bytes, count: int) -> bytes:
        return b""

    def find(self, start: Place, count: int, seed: int) -> tuple[Sequence[Record], bytes]:
        """The records, and the key that comes next."""

    def load(self, record: Record) -> Sample:
        """Its image, and its label or other target."""

    def load_together(self, records: Sequence[Record]) -> tuple[NDArray[Any], Sequence[int]] | None:
        """Their images and labels, where that is quicker than loading each."""
        return None

    def name(self, record: Record) -> str: ...


class OrderedImages(Images[Record]):
    """Images whose records can be found by number, and so be shuffled anew for each epoch."""

    def __init__(self, shuffle: bool) -> None:
        self.shuffle = shuffle
        self.given_order: Callable[[int], NDArray[np.intp]] | None = None  # of each epoch, in place of its own

    def order(self, seed: int, epoch: int) -> NDArray[np.intp] | range:
        if self.given_order:
            return self.given_order(epoch)
        return permutation(self.size, seed, epoch) if self.shuffle else range(self.size)

    def find(self, start: Place, count: int, seed: int) -> tuple[list[Record], bytes]:
        stretches = epochs(start.position, count, self.size)
        return self.numbered([n for epoch, first, stop in stretches for n in self.order(seed, epoch)[first:stop]]), b""

    def numbered(self, numbers: Sequence[int]) -> list[Record]:
        raise NotImplementedError


@dataclass(frozen=True)
class ImageBatcher(Generic[Record]):
    """Makes batches of these arrays: the cropped images, each one's (top, left, mirrored), and then the targets'."""

    images: Images[Record]
    crop: int = 0  # 0 for none
    random_crop: bool = False
    mirror: bool = False
    shape: tuple[int, ...] | None = None  # that every record must have, to match a mean image

    @property
    def size(self) -> int:
        return self.images.size

    def place_at(self, position: int) -> Place:
        return self.images.place_at(position)

    def key_after(self, key: bytes, count: int) -> bytes:
        return self.images.key_after(key, count)

    def make(self, start: Place, count: int, seed: int) -> Batch:
        records, next_key = self.images.find(start, count, seed)
        end, drawn = Place(start.position + count, next_key), self._draws(start.position, len(records), seed)
        first = self._load(records[0]) if self.images.one_by_one else None
        if first and self._worth_threads(records, first[0]):
            crops, sizes, labels = self._load_crops(records, first, drawn)
            return self._named(records, crops, self._views(sizes, drawn), labels, end)
        images, labels = self.load(records, first)
        sizes = [images.shape[2:]] if isinstance(images, np.ndarray) else [image.shape[1:] for image in images]
        return self.batch(records, images, self._views(sizes, drawn), labels, end)

    def batch(
        self, records: Sequence[Record], images: Stack, views: NDArray[Any], labels: Sequence[Target], end: Place
    ) -> Batch:
        if self.crop and isinstance(images, np.ndarray):
            images = _crop_all(images, views, self.crop)
        elif self.crop:
            corners = views[:, :2].tolist()
            images = tuple(
                x[:, i : i + self.crop, j : j + self.crop] for x, (i, j) in zip(images, corners, strict=True)
            )
        return self._named(records, images, views, labels, end)

    def _named(
        self, records: Sequence[Record], crops: Stack, views: NDArray[Any], labels: Sequence[Target], end: Place
    ) -> Batch:
        def name(sample: int) -> str:
            return self.images.name(records[sample])

        return Batch((self._stack(records, crops), views, *stack_targets(labels, name)), name, end)

    def load(self, records: Sequence[Record], first: Sample | None = None) -> tuple[Stack, Sequence[Target]]:
        """Their uncropped images, and their labels. `first` is the first record's, if it is loaded already."""
        if together := self.images.load_together(records):
            self._load(records[0], (together[0][0], together[1][0]))  # checks the shape that they share
            return together
        first = first or self._load(records[0])
        each = _on_every_core if self._worth_threads(records, first[0]) else map
        images, labels = zip(first, *each(self._load, records[1:]), strict=True)
        return images, labels

    def _load_crops(
        self, records: Sequence[Record], first: Sample, drawn: NDArray[np.uint32]
    ) -> tuple[Stack, Sequence[tuple[int, ...]], Sequence[Target]]:
        """Their crops, uncropped sizes and labels. The thread that decodes an image writes its crop into the batch."""
        side, numbers = self.crop, drawn.tolist()
        shape, dtype = (len(first[0]), side, side) if side else first[0].shape, first[0].dtype
        crops, unlike = staging.empty((len(records), *shape), dtype), dict[int, Image]()

        def place(sample: int) -> tuple[tuple[int, ...], Target]:
            image, label = self._load(records[sample]) if sample else first
            size = image.shape[1:]
            if side:
                top = self._offset(size[0], numbers[sample][0])
                left = self._offset(size[1], numbers[sample][1])
                image = image[:, top : top + side, left : left + side]
            if image.shape == shape and image.dtype == dtype:
                crops[sample] = image
            else:
                unlike[sample] = image
            return size, label

        sizes, labels = zip(*_on_every_core(place, range(len(records))), strict=True)
        return [unlike.get(*pair) for pair in enumerate(crops)] if unlike else crops, sizes, labels

    def _worth_threads(self, records: Sequence[Record], example: Image) -> bool:
        return self.images.one_by_one and len(records) > 1 and example.size > FEW_VALUES

    def _load(self, record: Record, loaded: Sample | None = None) -> Sample:
        try:
            image, label = loaded or self.images.load(record)
            if self.shape:
                require_size_of_mean(image, self.shape)
            if self.crop and self.crop > min(image.shape[1:]):
                raise DataError(f"it is {shape_text(image.shape)}, too small for a crop_size of {self.crop}")
        except DataError as error:
            raise DataError(f"{self.images.name(record)}: {error}") from None
        return image, label

    def _draws(self, position: int, count: int, seed: int) -> NDArray[np.uint32]:
        """For each sample, the random numbers that decide its top, its left and its mirroring."""
        return draws(seed, position, count, 3) if self.crop or self.mirror else np.zeros((count, 3), np.uint32)

    def _offset(self, length: Any, number: Any) -> Any:
        """Where the crop starts along a side of this length. Both may be arrays."""
        slack = length - self.crop
        return number % (slack + 1) if self.random_crop else slack // 2

    def _views(self, sizes: Sequence[tuple[int, ...]], drawn: NDArray[np.uint32]) -> NDArray[np.int32]:
        """`sizes` is each image's height and width, or the pair that they share."""
        views = np.zeros(drawn.shape, np.int32)
        if self.crop:
            views[:, :2] = self._offset(np.array(sizes), drawn[:, :2])
        if self.mirror:
            views[:, 2] = drawn[:, 2] & 1
        return views

    def _stack(self, records: Sequence[Record], images: Stack) -> NDArray[Any]:
        if isinstance(images, np.ndarray):
            return np.ascontiguousarray(images)
        stack = staging.empty((len(images), *images[0].shape), np.result_type(*{image.dtype for image in images}))
        try:
            stack[...] = images
            return stack
        except ValueError:
            odd = next(sample for sample, image in enumerate(images) if image.shape != images[0].shape)
            advice = "set force_color or force_gray"
            if len(images[odd]) == len(images[0]):
                advice = "set crop_size, or resize the images: by new_height and new_width, or with `netrun dataset`"
            raise DataError(
                f"{self.images.name(records[odd])} is {shape_text(images[odd].shape)}, but others in its batch are "
                f"{shape_text(images[0].shape)}; {advice}"
            ) from None


def require_size_of_mean(image: Image, shape: tuple[int, ...]) -> None:
    if image.shape != shape:
        raise DataError(f"it is {shape_text(image.shape)}, but the mean file is {shape_text(shape)}")


def _on_every_core(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterable[Result]:
    return threads.in_parallel(function, items, threads.CORES, chunk=-(-len(items) // (2 * threads.CORES)))


def _crop_all(images: NDArray[Any], views: NDArray[Any], side: int) -> NDArray[Any]:
    """One indexing of all the possible crops, in which a row of a crop is a single item."""
    images = np.ascontiguousarray(images)
    (count, channels, height, width), (image, channel, row, column) = images.shape, images.strides
    shape = count, height - side + 1, width - side + 1, channels, side
    crops = np.ndarray(shape, f"V{side * images.itemsize}", images.data, 0, (image, row, column, channel, row))
    return crops[np.arange(count), views[:, 0], views[:, 1], ..., None].view(images.dtype)
