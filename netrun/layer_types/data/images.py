"""Layers that read labelled images."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from netrun.data.augmentation import Augmentation, AugmentedImages
from netrun.data.batches import Batcher, Place
from netrun.data.database import DatabaseImages, open_database
from netrun.data.image_list import ListedImages
from netrun.data.image_transform import ImageTransform
from netrun.data.images import ImageBatcher, Images, OrderedImages
from netrun.data.rcnn_windows import WindowBatcher, WindowImages
from netrun.data.samples import box_table_shape
from netrun.errors import NetrunError, require, shape_text
from netrun.formats.datasets.targets import Boxes, Mask, Target
from netrun.formats.definitions.upgrade import TRANSFORM_FIELDS
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.base import Builder
from netrun.layer_types.data.base import Guess, deployed_shape
from netrun.layer_types.data.source import PREFETCHED, Source
from netrun.logs import log
from netrun.plan import ops
from netrun.plan.graph import REAL, Shape, Value

MOST_PREFETCHED = 64  # batches
SAMPLED = 8  # records that stand for a data set


class ImageSource(Source, abstract=True):
    """A layer whose tops are images (augmented, cropped, less the mean, scaled and mirrored) and their targets."""

    tops = (1, 2)
    moved: tuple[str, ...] = TRANSFORM_FIELDS  # the fields of `param` that Caffe reads from transform_param instead
    usual_target: Target = 0  # stands for its records' targets, where those cannot be read
    _mean_is_off = False  # whether its batches come with the mean subtracted

    def setup(self) -> None:
        given = self.definition.transform_param
        for name in filter(self.param.HasField, self.moved):
            require(
                given.HasField(name) or getattr(self.param, name) == getattr(given, name),
                f"Caffe ignores {name} in a `layer`'s {self.options[0]}; move it to transform_param, or delete it",
            )
        require(not (given.mean_file and given.mean_value), "give either mean_file or mean_value, not both")
        self.augmentation  # noqa: B018 (making it checks its options)

    @functools.cached_property
    def augmentation(self) -> Augmentation:
        return Augmentation(self.definition.transform_param)

    @property
    def transform(self) -> ImageTransform:
        """What its definition says is done to each image."""
        return ImageTransform.of(self.definition.transform_param, self.context.path)

    def whole_transform(self) -> ImageTransform:
        """Its transform, with the resizing that its images get here, or got before they were stored."""
        return self.augmentation.after(self._stored_transform())

    def _stored_transform(self) -> ImageTransform:
        return self.transform

    @functools.cached_property
    def images(self) -> Images[Any]:
        raise NotImplementedError

    @functools.cached_property
    def mean(self) -> Floats | None:
        return self.transform.read_mean()

    def mean_of(self, channels: int) -> Floats | None:
        if self.mean is None:
            return None
        count = len(self.mean)
        require(count in (1, channels), f"give one mean_value, or one for each of the {channels} channels, not {count}")
        return np.broadcast_to(self.mean, (channels, *self.mean.shape[1:]))

    def batcher(self) -> tuple[Batcher, int]:
        images, transform, mean = self.images, self.transform, self.mean
        shape = mean.shape if mean is not None and transform.mean_file else None
        if self.augmentation.active or images.spatial:
            mean = mean[::-1] if mean is not None and transform.rgb else mean
            images = AugmentedImages(images, self.augmentation, mean, self.training)
            self._mean_is_off = images.subtracted is not None
            if images.finishes:
                return ImageBatcher(images), PREFETCHED
        return ImageBatcher(images, transform.crop, self.training, transform.mirror, shape), PREFETCHED

    def order(self, seed: int, epoch: int) -> NDArray[np.intp]:
        if isinstance(self.images, OrderedImages):
            return np.asarray(self.images.order(seed, epoch))
        return super().order(seed, epoch)

    def record_shapes(self) -> Iterator[Shape]:
        """Yields the shapes of its first images, before they are cropped, or nothing if they cannot be found out."""
        transform = self.transform
        if transform.size:
            yield 3 if transform.color else 1, *transform.size
            return
        with suppress(NetrunError):
            if transform.mean_file and self.mean is not None:
                yield self.mean.shape
                return
        with suppress(NetrunError):
            for record in self.images.find(Place(0, b""), SAMPLED, 0)[0]:
                yield self.images.load(record)[0].shape

    def top_shapes(self) -> list[Shape | Guess | None]:
        images, batch, target = self._images_shape(), self.param.batch_size, self.usual_target
        if len(self.definition.top) > 1 and self.definition.data_param.source:
            with suppress(NetrunError):
                target = getattr(self.images, "first_target", target)
        if isinstance(target, Mask):
            sides = images.shape[2:] if isinstance(images, Guess) else images and images[2:]
            return [images, sides and (batch, 1, *sides), (batch, 1, 1, 2)]
        return [images, box_table_shape(batch) if isinstance(target, Boxes) else (batch, *np.shape(target))]

    def _images_shape(self) -> Shape | Guess | None:
        transform, batch, sides = self.transform, self.param.batch_size, self.augmentation.sides
        if sides and transform.size is not None:  # it decodes the files itself
            return batch, 3 if transform.color else 1, *sides
        if self.augmentation.active and not sides and (made := super().top_shapes()):
            return made[0]
        for channels, *stored in self.record_shapes():
            return batch, channels, *(sides or stored)
        channels = 1 if transform.color is False else len(transform.mean_value) if transform.mean_value[1:] else 3
        if sides and self.augmentation.active and (transform.mean_value[1:] or transform.color is not None):
            return batch, channels, *sides
        if deployed := deployed_shape(self.definition.top[0], 1, self.context.path):
            return Guess((batch, *deployed.shape[1:2], *(sides or deployed.shape[2:])), deployed.origin)
        origin = "its crop_size" if transform.crop else "its transform_param"
        return Guess((batch, channels, *sides), origin) if sides else None

    def emit(self, net: Builder) -> list[Value]:
        return [self.prepared_images(net), *(net.feed(each.shape) for each in self.loader.peek().arrays[2:])]

    def prepared_images(self, net: Builder) -> Value:
        images, views = self.loader.peek().arrays[:2]
        mean = None if self._mean_is_off else self.mean_of(images.shape[1])
        prepared = net.apply(
            ops.PrepareImages(self.transform.scale),
            net.feed(images.shape, "uint8" if images.dtype == np.uint8 else REAL),
            net.feed(views.shape, "int32"),
            None if mean is None else net.constant(mean),
        )
        if scales := self.transform.channel_scale:
            channels = images.shape[1]
            require(len(scales) == channels, f"give one scale, or one for each of the {channels} channels")
            prepared = net.apply(ops.Scale(1), prepared, net.constant(np.array(scales, np.float32)), None)
        return prepared

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        images, *others = super().feed(values, moment)  # batches are BGR
        return [images[:, ::-1] if self.transform.rgb and images.shape[1] == 3 else images, *others]


class Data(ImageSource):
    """The records of an LMDB or a LevelDB, in the order of their keys unless they are shuffled."""

    options: ClassVar[tuple[str, ...]] = ("data_param", "transform_param")

    def setup(self) -> None:
        super().setup()
        given = self.definition.transform_param
        require(not (given.force_color and given.force_gray), "give either force_color or force_gray, not both")

    @property
    def transform(self) -> ImageTransform:
        given = self.definition.transform_param
        color = True if given.force_color or self.param.force_encoded_color else False if given.force_gray else None
        return replace(super().transform, color=color)

    def _stored_transform(self) -> ImageTransform:
        sizes = {shape[1:] for shape in self.record_shapes()}
        if len(sizes) == 1:
            size = sizes.pop()
            return replace(self.transform, size=size, sizing=f"resize to {shape_text(size)}, as the records are")
        shorter = tuple(set(map(min, sizes)))
        return replace(self.transform, size=shorter if len(shorter) == 1 else () if sizes else None)

    @functools.cached_property
    def images(self) -> DatabaseImages:
        return DatabaseImages(open_database(self.source), self.transform.color, self.param.shuffle)

    def batcher(self) -> tuple[Batcher, int]:
        return super().batcher()[0], min(self.param.prefetch, MOST_PREFETCHED)


class ImageFiles(ImageSource, abstract=True):
    """A layer that decodes and resizes the image files that a text file lists."""

    options = ("image_data_param", "transform_param")

    def setup(self) -> None:
        super().setup()
        require(
            bool(self.param.new_height) == bool(self.param.new_width), "give both new_height and new_width, or neither"
        )

    @property
    def transform(self) -> ImageTransform:
        size = (self.param.new_height, self.param.new_width) if self.param.new_height else ()
        sizing = f"resize to {shape_text(size)} (bilinear)" if size else ""
        return replace(super().transform, color=self.param.is_color, size=size, sizing=sizing)


class ImageData(ImageFiles):
    """The image files that a text file lists with their labels."""

    @functools.cached_property
    def images(self) -> ListedImages:
        return ListedImages(self.source, self.param, self.context.path)

    @property
    def label_fault(self) -> NetrunError | None:
        return self.images.label_fault

    def follow(self, leader: Source) -> None:
        """Give the images in the order in which the other layer gives its records."""
        order = functools.lru_cache(2)(leader.order)
        self.images.given_order = lambda epoch: order(leader.context.seed, epoch)


class WindowData(ImageSource):
    """Boxes that a text file lists, drawn at random and warped to crop_size: background first, then foreground."""

    options = ("window_data_param", "transform_param")
    moved = tuple(name for name in TRANSFORM_FIELDS if name != "scale")

    @property
    def transform(self) -> ImageTransform:
        p, side = self.param, self.definition.transform_param.crop_size
        window = "the square around each window" if p.crop_mode == "square" else "each window"
        context = f", of which {p.context_pad} pixels on each side are its surroundings" * bool(p.context_pad)
        sizing = f"warp {window} to {side} x {side}{context}"
        return replace(super().transform, color=True, size=(side, side), sizing=sizing, warps=True, scale=p.scale)

    def setup(self) -> None:
        super().setup()
        p, side = self.param, self.transform.crop
        require(not self.augmentation.active, "its transform_param can only crop, mirror and subtract a mean")
        require(side, "transform_param has no crop_size, which is the size that the windows are warped to")
        require(2 * p.context_pad < side, f"a context_pad of {p.context_pad} leaves nothing of a crop_size of {side}")
        require(p.crop_mode in ("warp", "square"), f"unknown crop_mode {p.crop_mode!r}; known: square, warp")
        require(0 <= p.fg_fraction <= 1, "fg_fraction must be from 0 to 1")

    def batcher(self) -> tuple[Batcher, int]:
        p, given, side = self.param, self.definition.transform_param, self.transform.crop
        if given.HasField("scale") and given.scale != p.scale:
            log.warning(
                "%s: layer %r: as in Caffe, only a `layer`'s window_data_param can scale windows, so %g is ignored",
                *(self.context.path, self.name, given.scale),
            )
        mean, top, left = self.mean_of(3), 0, 0
        if mean is not None and self.transform.mean_file:
            require(min(mean.shape[1:]) >= side, f"the mean file is {shape_text(mean.shape)}, smaller than crop_size")
            top, left = ((length - side) // 2 for length in mean.shape[1:])
        # What lies beyond the image is to be zero once the mean is taken off.
        fill = np.zeros((3, side, side)) + (0 if mean is None else mean[:, top : top + side, left : left + side])
        fill = fill[::-1] if self.transform.rgb else fill
        windows = WindowImages(self.source, self.context.path, p, self.transform.mirror, fill)
        return WindowBatcher(windows, (top, left)), PREFETCHED
