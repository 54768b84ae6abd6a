"""The forks' layers that read images with boxes or masks."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.data.augmentation import RESIZINGS, Augmentation
from netrun.data.database import DatabaseImages, open_database
from netrun.data.image_list import MaskedImages
from netrun.data.images import OrderedImages
from netrun.data.resizing import resize
from netrun.data.samples import box_table_shape
from netrun.errors import DataError, located, require
from netrun.formats.datasets import images
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.targets import IGNORED, Boxes, Mask
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder
from netrun.layer_types.data.base import Guess
from netrun.layer_types.data.images import Data, ImageFiles
from netrun.plan.graph import Shape, Value


class AnnotatedData(Data):
    """The images and boxes of a database that SSD's fork or `netrun dataset` wrote.

    Each row of the second top is a box: image, class, instance, left, top, right, bottom, difficult. Spare rows are -1.
    """

    options = ("data_param", "transform_param", "annotated_data_param")
    usual_target = Boxes(np.empty((0, 7), np.float32))

    @functools.cached_property
    def augmentation(self) -> Augmentation:
        return Augmentation(self.definition.transform_param, self.definition.annotated_data_param.batch_sampler)

    def with_batch(self, shape: Shape, batch: int) -> Shape:
        return box_table_shape(batch) if len(shape) == 4 else super().with_batch(shape, batch)


class MaskSource(ImageFiles, abstract=True):
    """A layer that reads images and their masks: from a list of pairs of paths, or from `netrun dataset`'s LMDB."""

    usual_target = Mask(np.empty((1, 0, 0), np.uint8), ())
    ignored = IGNORED  # what a mask is padded with

    @functools.cached_property
    def augmentation(self) -> Augmentation:
        return Augmentation(self.steps(), ignored=self.ignored)

    def steps(self) -> Message:
        """Its transform_param, with the steps that its own options state."""
        steps = copy.deepcopy(self.definition.transform_param)
        if self.param.new_height and not any(map(steps.HasField, RESIZINGS)):
            steps.resize_param.height, steps.resize_param.width = self.param.new_height, self.param.new_width
        return steps

    @functools.cached_property
    def images(self) -> OrderedImages[Any]:
        if not self.source.is_dir():
            return MaskedImages(self.source, self.param, self.context.path, self.read_mask)
        stored = DatabaseImages(open_database(self.source), self.param.is_color, self.param.shuffle)
        require(isinstance(stored.first_target, Mask), f"the records of {self.source} have no masks")
        return stored

    def read_mask(self, root: str, name: str, image: Image) -> Image:
        """The mask of an image, whose line of the list goes on with `name`."""
        if not name:
            raise DataError("the path of its mask is missing")
        with located(f"the mask {root + name!r}"):
            return self.decode_mask(images.read(root + name))

    def decode_mask(self, content: bytes) -> Image:
        return images.decode_indices(content)


class DenseImageData(MaskSource):
    """SegNet's images and masks. In ENet's encoder, the masks are `label_divide_factor` times smaller."""

    options = ("dense_image_data_param", "transform_param")
    moved = ("mean_file",)

    def steps(self) -> Message:
        p, steps = self.param, super().steps()
        require(bool(p.crop_height) == bool(p.crop_width), "give both crop_height and crop_width, or neither")
        steps.mirror |= p.mirror
        if p.crop_height:
            steps.crop_h, steps.crop_w = p.crop_height, p.crop_width
        return steps

    def top_shapes(self) -> list[Shape | Guess | None]:
        pictures, masks, *_ = super().top_shapes()
        return [pictures, self._divided(masks) if isinstance(masks, tuple) else None]

    def emit(self, net: Builder) -> list[Value]:
        return [self.prepared_images(net), net.feed(self._divided(self.loader.peek().arrays[2].shape))]

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        pictures, views, masks, _ = super().feed(values, moment)
        *_, height, width = self._divided(masks.shape)
        return pictures, views, resize(masks[:, 0], height, width, "nearest")[:, None]

    def _divided(self, masks: Shape) -> Shape:
        require(factor := self.param.label_divide_factor, "label_divide_factor must be at least 1")
        return *masks[:2], *(max(side // factor, 1) for side in masks[2:])


class ImageSegData(MaskSource):
    """DeepLab's images and masks. A third top has the height and width of each image, within the crop."""

    tops = (1, 3)

    def setup(self) -> None:
        self.ignored = self.param.ignore_label
        super().setup()

    def read_mask(self, root: str, name: str, image: Image) -> Image:
        p = self.param
        if p.label_type == p.PIXEL:
            return super().read_mask(root, name, image)
        if p.label_type == p.IMAGE and not (name.isdecimal() and len(name) < 8):
            raise DataError(f"its label is {name!r}, which is no whole number; for masks, set label_type: PIXEL")
        return np.full((1, *image.shape[1:]), int(name) if p.label_type == p.IMAGE else self.ignored, np.float32)


class ImageLabelmapData(MaskSource):
    """HED's images and maps of edges. A map's pixels become 1 where they are 128 or more, and elsewhere 0."""

    ignored = 0

    def decode_mask(self, content: bytes) -> Image:
        return resize(images.decode(content, color=False), self.param.new_height, self.param.new_width) >> 7
