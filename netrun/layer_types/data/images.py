"""Layers that read labelled images."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.data.batches import Batcher
from netrun.data.database import DatabaseImages, open_database
from netrun.data.image_list import ListedImages
from netrun.data.images import ImageBatcher, Images
from netrun.data.rcnn_windows import WindowBatcher, Windows
from netrun.errors import require, shape_text
from netrun.formats.definitions.upgrade import TRANSFORM_FIELDS
from netrun.formats.files import resolve
from netrun.formats.weights.blobs import Floats, read_mean
from netrun.layer_types.base import Builder
from netrun.layer_types.data.source import PREFETCHED, Source
from netrun.logs import log
from netrun.plan import ops
from netrun.plan.graph import REAL, Shape, Value

MOST_PREFETCHED = 64  # batches


class ImageSource(Source, abstract=True):
    """The tops are the images, which are cropped, less the mean, scaled and mirrored, and their labels."""

    tops = (1, 2)
    moved: tuple[str, ...] = TRANSFORM_FIELDS  # the fields of `param` that Caffe reads from transform_param instead

    def setup(self) -> None:
        self.transform = self.definition.transform_param
        for name in filter(self.param.HasField, self.moved):
            require(
                self.transform.HasField(name) or getattr(self.param, name) == getattr(self.transform, name),
                f"Caffe ignores {name} in a `layer`'s {self.options[0]}; move it to transform_param, or delete it",
            )
        self.scale = (self.transform if "scale" in self.moved else self.param).scale

    @functools.cached_property
    def mean(self) -> Floats | None:
        transform = self.transform
        require(not (transform.mean_file and transform.mean_value), "give either mean_file or mean_value, not both")
        if transform.mean_file:
            return read_mean(resolve(transform.mean_file, self.context.path))
        return np.array(transform.mean_value).reshape(-1, 1, 1) if transform.mean_value else None

    def mean_of(self, channels: int) -> Floats | None:
        if self.mean is None:
            return None
        count = len(self.mean)
        require(count in (1, channels), f"give one mean_value, or one for each of the {channels} channels, not {count}")
        return np.broadcast_to(self.mean, (channels, *self.mean.shape[1:]))

    def cropped(self, images: Images[Any]) -> Batcher:
        shape = self.mean.shape if self.mean is not None and self.transform.mean_file else None
        return ImageBatcher(images, self.transform.crop_size, self.training, self.transform.mirror, shape)

    def stored_sides(self) -> Shape:
        """The height and width of the first image, before it is cropped."""
        batcher = self.loader.batcher
        if isinstance(batcher, ImageBatcher):
            batcher = replace(batcher, crop=0)
        return batcher.make(batcher.place_at(0), 1, 0).arrays[0].shape[2:]

    def emit(self, net: Builder) -> list[Value]:
        images, views, labels = self.loader.peek().arrays
        mean = self.mean_of(images.shape[1])
        prepared = net.apply(
            ops.PrepareImages(self.scale),
            net.feed(images.shape, "uint8" if images.dtype == np.uint8 else REAL),
            net.feed(views.shape, "int32"),
            None if mean is None else net.constant(mean),
        )
        return [prepared, net.feed(labels.shape)]


class Data(ImageSource):
    """The records of an LMDB or a LevelDB, in the order of their keys."""

    options = ("data_param", "transform_param")

    def batcher(self, source: Path) -> tuple[Batcher, int]:
        p, transform = self.param, self.transform
        require(not (transform.force_color and transform.force_gray), "give either force_color or force_gray, not both")
        color = True if transform.force_color or p.force_encoded_color else False if transform.force_gray else None
        return self.cropped(DatabaseImages(open_database(source), color)), min(p.prefetch, MOST_PREFETCHED)


class ImageData(ImageSource):
    """The image files that a text file lists with their labels."""

    options = ("image_data_param", "transform_param")

    def batcher(self, source: Path) -> tuple[Batcher, int]:
        p = self.param
        require(bool(p.new_height) == bool(p.new_width), "give both new_height and new_width, or neither")
        size = p.new_height, p.new_width
        self._images = ListedImages(source, p.root_folder, self.context.path, p.is_color, size, p.shuffle)
        self.label_fault = self._images.label_fault
        return self.cropped(self._images), PREFETCHED

    def order(self, seed: int, epoch: int) -> NDArray[np.intp]:
        return np.asarray(self._images.order(seed, epoch))

    def follow(self, leader: Source) -> None:
        """Give the images in the order in which the other layer gives its records."""
        order = functools.lru_cache(2)(leader.order)
        self._images.given_order = lambda epoch: order(leader.context.seed, epoch)


class WindowData(ImageSource):
    """Boxes that a text file lists, drawn at random and warped to crop_size: background first, then foreground."""

    options = ("window_data_param", "transform_param")
    moved = tuple(name for name in TRANSFORM_FIELDS if name != "scale")

    def batcher(self, source: Path) -> tuple[Batcher, int]:
        p, side = self.param, self.transform.crop_size
        require(side, "transform_param has no crop_size, which is the size that the windows are warped to")
        require(2 * p.context_pad < side, f"a context_pad of {p.context_pad} leaves nothing of a crop_size of {side}")
        require(p.crop_mode in ("warp", "square"), f"unknown crop_mode {p.crop_mode!r}; known: square, warp")
        require(0 <= p.fg_fraction <= 1, "fg_fraction must be from 0 to 1")
        if self.transform.HasField("scale") and self.transform.scale != p.scale:
            log.warning(
                "%s: layer %r: as in Caffe, only a `layer`'s window_data_param can scale windows, so %g is ignored",
                *(self.context.path, self.name, self.transform.scale),
            )
        mean, top, left = self.mean_of(3), 0, 0
        if mean is not None and self.transform.mean_file:
            require(min(mean.shape[1:]) >= side, f"the mean file is {shape_text(mean.shape)}, smaller than crop_size")
            top, left = ((length - side) // 2 for length in mean.shape[1:])
        # What lies beyond the image is to be zero once the mean is taken off.
        fill = np.zeros((3, side, side)) + (0 if mean is None else mean[:, top : top + side, left : left + side])
        windows = Windows(source, self.context.path, p, self.transform.mirror, fill)
        return WindowBatcher(windows, (top, left)), PREFETCHED
