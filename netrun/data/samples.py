"""Cuts, resizes, mirrors and stacks samples. Their boxes and masks move with their images."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends import staging
from netrun.data.resizing import Interpolation, resize
from netrun.errors import DataError
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.targets import CORNERS, IGNORED, Boxes, Mask, Sample, Target
from netrun.formats.schema import Message

ROWS_EACH = 32  # that a batch's table of boxes has for each image, unless the boxes need more


class Window(NamedTuple):
    """A rectangle of an image's pixels, which may reach beyond it."""

    top: int
    left: int
    height: int
    width: int

    def within(self, height: int, width: int) -> "Window":
        """The part that an image of this size has."""
        top, left = min(max(self.top, 0), height), min(max(self.left, 0), width)
        bottom, right = min(self.top + self.height, height), min(self.left + self.width, width)
        return Window(top, left, max(bottom - top, 0), max(right - left, 0))

    def fractions(self, height: int, width: int) -> NDArray[np.float32]:
        """Its left, top, right and bottom, where an image of this size reaches from 0 to 1."""
        right, bottom = self.left + self.width, self.top + self.height
        return np.array([self.left / width, self.top / height, right / width, bottom / height], np.float32)


def cut(
    sample: Sample, window: Window, fill: Sequence[int] = (0,), ignored: int = IGNORED, emit: Message | None = None
) -> Sample:
    """The part of a sample that a window shows. Beyond the image there is `fill`, and beyond a mask `ignored`.

    Boxes are clipped. Those that lie outside, or do not meet the EmitConstraint, are dropped.
    """
    image, target = sample
    if isinstance(target, Boxes):
        target = _cut_boxes(target, window.fractions(*image.shape[1:]), emit)
    elif isinstance(target, Mask):
        target = target._replace(values=_cut_pixels(target.values, window, (ignored,)))
    return _cut_pixels(image, window, fill), target


def _cut_pixels(image: Image, window: Window, fill: Sequence[int]) -> Image:
    top, left, height, width = shown = window.within(*image.shape[1:])
    part = image[:, top : top + height, left : left + width]
    if shown == window:
        return part
    fits = min(fill) >= 0 and max(fill) <= 255
    canvas = np.empty((len(image), window.height, window.width), image.dtype if fits else np.float32)
    for plane, value in zip(canvas, np.broadcast_to(fill, len(image)), strict=True):
        plane.fill(value)
    if part.size:
        canvas[:, top - window.top :, left - window.left :][:, :height, :width] = part
    return canvas


def _cut_boxes(boxes: Boxes, window: NDArray[np.float32], emit: Message | None) -> Boxes:
    rows = boxes.rows.copy()
    corners = (rows[:, CORNERS].reshape(-1, 2, 2) - window[:2]) / (window[2:] - window[:2])
    clipped = corners.clip(0, 1)
    sides = clipped[:, 1] - clipped[:, 0]
    kept = (sides > 0).all(1)
    if emit is not None and emit.emit_type == emit.CENTER:
        kept &= (abs(corners.sum(1) - 1) <= 1).all(1)
    elif emit is not None:
        kept &= sides.prod(1) > emit.emit_overlap * (corners[:, 1] - corners[:, 0]).prod(1)
    rows[:, CORNERS] = clipped.reshape(-1, 4)
    return Boxes(rows[kept])


def resized(sample: Sample, height: int, width: int, method: Interpolation) -> Sample:
    image, target = sample
    if isinstance(target, Mask):
        target = target._replace(values=resize(target.values, height, width, "nearest"))
    return resize(image, height, width, method), target


def mirrored(sample: Sample) -> Sample:
    image, target = sample
    if isinstance(target, Boxes):
        rows = target.rows.copy()
        rows[:, [2, 4]] = 1 - rows[:, [4, 2]]
        target = Boxes(rows)
    elif isinstance(target, Mask):
        target = target._replace(values=target.values[..., ::-1])
    return image[..., ::-1], target


def box_table_shape(images: int, boxes: int = 0) -> tuple[int, ...]:
    """The shape of a batch's boxes. It has spare rows, so that it seldom changes and a net's plan is reused."""
    rows = ROWS_EACH * images
    while rows < boxes:
        rows *= 4
    return 1, 1, rows, 8


def stack_targets(targets: Sequence[Any], name: Callable[[int], str]) -> tuple[NDArray[np.float32], ...]:
    """A batch's labels; or its table of boxes, each after its image's number; or its masks and their extents."""
    if set(map(type, targets)) == {int}:
        return (np.array(targets, np.float32),)
    first, kinds = targets[0], list(map(_described, targets))
    for sample, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise DataError(f"{name(sample)} has {kind}, but others in its batch have {kinds[0]}")
    if isinstance(first, Boxes):
        counts = [len(target.rows) for target in targets]
        table = np.full(box_table_shape(len(targets), sum(counts)), -1, np.float32)
        table[0, 0, : sum(counts), 0] = np.arange(len(targets)).repeat(counts)
        table[0, 0, : sum(counts), 1:] = np.concatenate([target.rows for target in targets])
        return (table,)
    if isinstance(first, Mask):
        masks = staging.empty((len(targets), *first.values.shape), np.float32)
        np.stack([target.values for target in targets], out=masks)
        extents = np.minimum([target.extent for target in targets], masks.shape[2:])
        return masks, extents.astype(np.float32).reshape(-1, 1, 1, 2)
    return (np.array(targets, np.float32),)


def _described(target: Target) -> str:
    if isinstance(target, np.ndarray):
        return f"a list of {target.size} labels"
    return "boxes" if isinstance(target, Boxes) else "a mask" if isinstance(target, Mask) else "one label"
