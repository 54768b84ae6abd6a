"""Draws boxes, masks and captions over images, for `netrun predict --draw`."""

import colorsys
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from netrun.errors import require
from netrun.formats.datasets import images
from netrun.formats.files import PathLike, accessing
from netrun.formats.outputs import write_output
from netrun.workflows.presentation.text import printable

Box = tuple[float, ...]  # left, top, right and bottom

# Pascal VOC's colours, as RGB: the bits of a class's number are dealt out to the channels in turn.
PALETTE = np.array(
    [[sum((n >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)] for n in range(256)],
    np.uint8,
)
# Colours that stand out against a photograph. Hues are a golden angle apart. Class 0, often a background, is black.
BRIGHT = np.array([colorsys.hsv_to_rgb(n * 0.618, 1 - n // 8 % 2 / 2, 255 * bool(n)) for n in range(256)]).astype(
    np.uint8
)


class Gallery:
    """A folder for the pictures of some image files, which keep the folders that tell them apart."""

    def __init__(self, folder: PathLike, paths: Sequence[str]) -> None:
        self._folder = Path(folder)
        whole = {path: Path(os.path.abspath(path)) for path in paths}  # noqa: PTH100 (a link keeps its own name)
        drives = {path.anchor for path in whole.values()}
        require(len(drives) == 1, "the images to draw must be on one drive")
        root = os.path.commonpath([path.parent for path in whole.values()])
        self._names = {path: full.relative_to(root) for path, full in whole.items()}
        self._stems = Counter(name.with_suffix("") for name in set(self._names.values()))

    def add(self, path: str, captions: Sequence[tuple[int, str, Box | None]], mask: NDArray[Any] | None) -> None:
        """Write the image under its mask and its captions. Each of those has a class, a text and perhaps a box."""
        pixels, name = images.decode(images.read(path), color=True)[::-1].transpose(1, 2, 0), self._names[path]
        as_png = Path(f"{name}.png") if self._stems[name.with_suffix("")] > 1 else name.with_suffix(".png")
        if mask is not None:
            plain = mask.dtype != np.uint8  # a palette has only 256 colours
            content = images.encode(mask[None], "png") if plain else images.encode_indices(mask[None], PALETTE)
            self._write("masks" / as_png, content, path)
            pixels = pixels // 2 + BRIGHT.take(mask, 0, mode="wrap") // 2
        name = name if name.suffix.lower() in (".jpg", ".jpeg", ".png") else as_png
        drawn = np.asarray(_captioned(Image.fromarray(pixels), captions)).transpose(2, 0, 1)[::-1]
        self._write(name, images.encode(drawn, name.suffix[1:]), path)

    def _write(self, name: Path, content: bytes, source: str) -> None:
        with accessing(target := self._folder / name, "write"):
            target.parent.mkdir(parents=True, exist_ok=True)
        write_output(target, content, [source])


def outside(folder: PathLike, paths: Iterable[str]) -> list[str]:
    """The files that are not in the folder of pictures, where an earlier run may have left some."""
    root = Path(folder).resolve()
    others = [path for path in paths if not Path(path).parent.resolve().is_relative_to(root)]
    require(others, f"the images are in {folder}; draw them into another folder")
    return others


def _captioned(picture: Image.Image, captions: Sequence[tuple[int, str, Box | None]]) -> Image.Image:
    """A caption stands on its box. Those with none form a list in the corner. The first are drawn on top."""
    pen, size = ImageDraw.Draw(picture), max(round(min(picture.size) / 32), 10)
    font, line = ImageFont.load_default(size), round(size * 1.3)
    for number, _, box in reversed(captions):
        if box:
            pen.rectangle((*box[:2], *map(max, box[:2], box[2:])), outline=_color(number), width=max(size // 6, 1))
    for row, (number, text, box) in reversed(list(enumerate(captions))):
        text, color = f" {printable(text)} ", _color(number)
        width = pen.textlength(text, font)
        left, top = (max(min(box[0], picture.width - width), 0), max(box[1] - line, 0)) if box else (0, row * line)
        pen.rectangle((left, top, left + width, top + line), color)
        light = np.dot(color, (0.3, 0.59, 0.11)) > 128
        pen.text((left, top + line / 2), text, "black" if light else "white", font, "lm")
    return picture


def _color(number: int) -> tuple[int, ...]:
    return tuple(BRIGHT[number % len(BRIGHT)].tolist())
