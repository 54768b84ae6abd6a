"""What is done to a sample between loading and cropping it. Its draws depend only on the seed and its position."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from netrun import randomness
from netrun.data import samples
from netrun.data.augmentation import colors, windows
from netrun.data.batches import Place
from netrun.data.image_transform import ImageTransform
from netrun.data.images import Images, require_size_of_mean
from netrun.data.resizing import Interpolation, with_shorter_side
from netrun.data.samples import Window
from netrun.errors import DataError, require, shape_text
from netrun.formats import schema
from netrun.formats.datasets.targets import CORNERS, IGNORED, Boxes, Mask, Sample
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats
from netrun.plan.graph import Shape

# The fields of a TransformationParameter that resize, of which it may have one; that move pixels; and that recolour.
RESIZINGS = "resize_param", "random_aspect_ratio_param", "random_resize_param"
_MOVING = *RESIZINGS, "expand_param", "scale_factors", "crop_h", "crop_w"
_COLORING = "distort_param", "color_jitter_param"

_METHODS: tuple[Interpolation, ...] = "linear", "area", "nearest", "cubic", "lanczos"  # Interp_mode's, from 1


class Augmentation:
    """The steps that a TransformationParameter and SSD's BatchSamplers state. Beyond a mask there is `ignored`.

    A window is drawn, resized and recoloured. Only the part of it that has the image is worked on, at its new size.
    """

    def __init__(self, p: Message, samplers: Sequence[Message] = (), ignored: int = IGNORED) -> None:
        self.p, self._ignored, self._given = p, ignored, {field.name for field, _ in p.ListFields()}
        self._samplers = windows.BoxSamplers(samplers) if samplers else None
        self.active = bool(samplers) or not self._given.isdisjoint(_MOVING + _COLORING)
        self.crop: Shape = (p.crop_size, p.crop_size) if p.crop_size else (p.crop_h, p.crop_w) if p.crop_h else ()
        self._emit = schema.optional(p, "emit_constraint")
        self._any_aspect = schema.optional(p, "random_aspect_ratio_param")
        resizings = p.resize_param, p.random_aspect_ratio_param.resize_param, p.random_resize_param.resize_param
        self._methods = [_METHODS[mode - 1] for each in resizings for mode in each.interp_mode] or ["linear"]
        self._check()

    def _check(self) -> None:
        p, aspect, sides = self.p, self._any_aspect, self.p.random_resize_param
        colors.check(p.distort_param, p.color_jitter_param)
        resizings = sorted(self._given.intersection(RESIZINGS))
        require(len(resizings) < 2, f"give only one of {' and '.join(resizings)}")
        require(bool(p.crop_h) == bool(p.crop_w), "give both crop_h and crop_w, or neither")
        require(1 <= p.expand_param.max_expand_ratio < math.inf, "max_expand_ratio must be at least 1")
        require(all(0 < factor < math.inf for factor in p.scale_factors), "scale_factors must be above 0")
        if "resize_param" in self._given:
            require(p.resize_param.height and p.resize_param.width, "resize_param needs a height and a width")
        if "random_resize_param" in self._given:
            require(0 < sides.min_size <= sides.max_size, "random_resize_param needs 0 < min_size <= max_size")
        if aspect is not None:
            require(self.crop, "random_aspect_ratio_param needs the size to resize to: crop_size, or crop_h and crop_w")
            require(
                0 < aspect.min_area_ratio <= aspect.max_area_ratio <= 1,
                "give 0 < min_area_ratio <= max_area_ratio <= 1",
            )
            require(0 < aspect.aspect_ratio_change < math.inf, "aspect_ratio_change must be above 0")

    @property
    def sides(self) -> Shape:
        """The height and width that every sample ends up with, or () if they depend on the image."""
        p = self.p.resize_param
        fixed = p.height and p.resize_mode != p.FIT_SMALL_SIZE and not self.p.scale_factors
        return self.crop or ((p.height, p.width) if fixed else ())

    @property
    def moves(self) -> dict[str, Any]:
        """The fields that decide where pixels go, but for those that only resize."""
        drawn = self._given.intersection(_MOVING) - {"resize_param"}
        fields = {name: copy.deepcopy(getattr(self.p, name)) for name in drawn}
        for name in drawn.intersection(RESIZINGS):
            fields[name].ClearField("resize_param")  # which has only the interpolation
        return fields

    def after(self, stored: ImageTransform) -> ImageTransform:
        """The transform that gives a photograph the size of the samples, where that of the records is `stored`."""
        p, least, most = self.p.resize_param, self.p.random_resize_param.min_size, self.p.random_resize_param.max_size
        size: Shape = (p.height, p.width) if p.height else ((least + most) // 2,) if most else ()
        if p.resize_mode == p.FIT_SMALL_SIZE:
            size = (min(size),)
        if self._any_aspect is not None:
            size = self.crop
        if not size:
            return stored
        sizing = f"resize {'the shorter side ' * (len(size) == 1)}to {shape_text(size)}"
        if p.resize_mode == p.FIT_LARGE_SIZE_AND_PAD:
            sizing = f"fit into {shape_text(size)}, keeping the aspect, and pad evenly"
        return replace(stored, size=size, sizing=sizing)

    def apply(self, sample: Sample, random: Random, fill: Sequence[int]) -> Sample:
        """The sample, uncropped. `fill` is the colour beyond its image."""
        p, window = self.p, self._window(sample, random)
        height, width = self.size(window.height, window.width, random)
        coloring = Random(random.getrandbits(32))  # a paired layer of targets draws the same places, but no colours
        steps = colors.distortions(p.distort_param, coloring) if "distort_param" in self._given else []
        steps += colors.jitters(p.color_jitter_param, coloring) if "color_jitter_param" in self._given else []
        shown = window.within(*sample[0].shape[1:])
        if not (shown.height and shown.width):
            return samples.cut(sample, Window(-height, 0, height, width), fill, self._ignored)
        top, rows = _scaled(shown.top - window.top, shown.height, window.height, height)
        left, columns = _scaled(shown.left - window.left, shown.width, window.width, width)
        sample = samples.cut(sample, shown, emit=self._emit)
        image, target = samples.resized(sample, rows, columns, coloring.choice(self._methods))
        sample = colors.recolored(image, steps), target
        if (rows, columns) != (height, width):
            sample = samples.cut(sample, Window(-top, -left, height, width), fill, self._ignored)
        padded = p.resize_param.resize_mode == p.resize_param.FIT_LARGE_SIZE_AND_PAD
        return self._letterboxed(sample) if padded else sample

    def _window(self, sample: Sample, random: Random) -> Window:
        (_, height, width), target = sample[0].shape, sample[1]
        window = Window(0, 0, height, width)
        if "expand_param" in self._given:
            window = windows.expanded(height, width, self.p.expand_param, random)
        if self._samplers:
            corners = target.rows[:, CORNERS] if isinstance(target, Boxes) else np.empty((0, 4), np.float32)
            canvas = window.fractions(height, width)
            corners = (corners.reshape(-1, 2, 2) - canvas[:2]) / (canvas[2:] - canvas[:2])
            window = self._samplers.draw(window, corners.reshape(-1, 4), random)
        if self._any_aspect is not None:
            part = windows.any_aspect(window.height, window.width, self._any_aspect, random)
            window = part._replace(top=window.top + part.top, left=window.left + part.left)
        return window

    def size(self, height: int, width: int, random: Random) -> Shape:
        """What a window of this size is resized to."""
        p, sides = self.p.resize_param, self.p.random_resize_param
        size: Shape = height, width
        if self._any_aspect is not None:
            return self.crop
        if sides.max_size:
            size = with_shorter_side(size, random.randint(sides.min_size, sides.max_size))
        elif p.height and p.resize_mode == p.WARP:
            size = p.height, p.width
        elif p.height:
            fits = (p.height, width * p.height // height), (height * p.width // width, p.width)
            size = max(fits) if p.resize_mode == p.FIT_SMALL_SIZE else min(fits)
        factor = random.choice(self.p.scale_factors) if self.p.scale_factors else 1
        return tuple(max(int(side * factor), 1) for side in size)

    def _letterboxed(self, sample: Sample) -> Sample:
        p, (image, _) = self.p.resize_param, sample
        if len(p.pad_value) not in (0, 1, len(image)):
            raise DataError(f"give one pad_value, or one for each of its {len(image)} channels")
        top, left = max(p.height - image.shape[1], 0) // 2, max(p.width - image.shape[2], 0) // 2
        fill = np.rint(p.pad_value or [0]).clip(0, 255).tolist()
        padded, target = samples.cut(sample, Window(-top, -left, p.height, p.width), fill, self._ignored)
        if p.pad_mode != p.CONSTANT:
            image = image[:, : p.height, : p.width]
            margins = (0, 0), (top, p.height - image.shape[1] - top), (left, p.width - image.shape[2] - left)
            padded = np.pad(image, margins, "reflect" if p.pad_mode == p.MIRRORED else "edge")
        return padded, target

    def cropped(self, sample: Sample, random: Random | None, fill: Sequence[int]) -> Sample:
        """Its crop, which without `random` is the central one. An image that has a mask is padded to fit."""
        (rows, columns), (_, height, width) = self.crop, sample[0].shape
        if (rows > height or columns > width) and not isinstance(sample[1], Mask):
            raise DataError(f"it is {shape_text(sample[0].shape)}, too small for a crop of {shape_text(self.crop)}")
        window = windows.placed(max(height, rows), max(width, columns), rows, columns, random)
        return samples.cut(sample, window, fill, self._ignored, self._emit)


def _scaled(start: int, length: int, old: int, new: int) -> tuple[int, int]:
    """The start and length, of at least a pixel, that a stretch of a side has once the side is resized."""
    first = min(round(start * new / old), new - 1)
    return first, max(round((start + length) * new / old) - first, 1)


class AugmentedImages(Images[tuple[Any, int]]):
    """Other images, augmented. A record is one of theirs, and the seed of its draws.

    If it `finishes` them, it also crops and mirrors: a batcher does that only to squares, and moves no targets. It
    must then subtract a mean image too, as that lies over the uncropped image. The mean is BGR, as records are.
    """

    one_by_one = True

    def __init__(self, images: Images[Any], augmentation: Augmentation, mean: Floats | None, training: bool) -> None:
        self._images, self._augmentation, self._training = images, augmentation, training
        self._fill = [0] if mean is None else mean.mean((1, 2)).round().clip(0, 255).astype(int).tolist()
        self.finishes = images.spatial or bool(augmentation.crop and not augmentation.p.crop_size)
        self.subtracted = mean if self.finishes and augmentation.p.mean_file else None

    @property
    def size(self) -> int:
        return self._images.size

    def place_at(self, position: int) -> Place:
        return self._images.place_at(position)

    def key_after(self, key: bytes, count: int) -> bytes:
        return self._images.key_after(key, count)

    def find(self, start: Place, count: int, seed: int) -> tuple[list[tuple[Any, int]], bytes]:
        records, key = self._images.find(start, count, seed)
        return [(each, randomness.derive("augment", seed, at)) for at, each in enumerate(records, start.position)], key

    def load(self, record: tuple[Any, int]) -> Sample:
        augmentation, random, sample = self._augmentation, Random(record[1]), self._images.load(record[0])
        fill = self._fill if len(self._fill) == len(sample[0]) else self._fill[:1]
        sample = augmentation.apply(sample, random, fill)
        if self.subtracted is not None:
            require_size_of_mean(sample[0], self.subtracted.shape)
            sample, fill = (sample[0] - self.subtracted, sample[1]), [0]
        if self.finishes and augmentation.crop:
            sample = augmentation.cropped(sample, random if self._training else None, fill)
        if self.finishes and augmentation.p.mirror and random.random() < 0.5:
            sample = samples.mirrored(sample)
        (image, target), p = sample, augmentation.p.resize_param
        if isinstance(target, Boxes) and p.height_scale and p.width_scale and p.resize_mode == p.FIT_SMALL_SIZE:
            target.rows[:, CORNERS] *= [image.shape[2] / p.width_scale, image.shape[1] / p.height_scale] * 2
        return sample

    def name(self, record: tuple[Any, int]) -> str:
        return self._images.name(record[0])
