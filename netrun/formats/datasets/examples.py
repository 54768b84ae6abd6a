"""A data set as a list of image files, each with its class, its boxes or its mask."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, located
from netrun.formats.datasets import images
from netrun.formats.datasets.annotations import labelme
from netrun.formats.datasets.image_headers import read_header
from netrun.formats.datasets.images import Image

Kind = Literal["classes", "boxes", "masks"]
SPLITS = "train", "val", "test"


@dataclass(frozen=True)
class MaskCoding:
    """How the pixels of a data set's masks stand for classes."""

    colors: tuple[int, ...] = ()  # of each class, as 0xRRGGBB
    black_and_white: bool = False  # bright pixels are class 1
    renumbered: Mapping[int, int] = field(default_factory=dict)  # what then becomes of some numbers
    drawn: Mapping[str, int] | None = None  # the class for each name, where the mask is a file of LabelMe's

    def read(self, path: str) -> Image:
        with located(f"the mask {path!r}"):
            content = images.read(path)
            values = images.decode(content, color=False) >> 7 if self.black_and_white else self._numbers(content)
        if not self.renumbered:
            return values
        table = np.arange(2**16, dtype=np.uint16)
        table[list(self.renumbered)] = list(self.renumbered.values())
        values = table[values]
        return values.astype(np.uint8) if values.max() < 256 else values

    def _numbers(self, content: bytes) -> Image:
        if self.colors and len(image := images.decode_any_depth(content)) >= 3:
            blue, green, red = image[:3].astype(np.int32)
            codes, order = red << 16 | green << 8 | blue, np.argsort(self.colors, kind="stable")
            known = np.array(self.colors)[order]
            places = known.searchsorted(codes).clip(max=len(known) - 1)
            if not (unknown := codes[known[places] != codes]).size:
                return order.astype(np.min_scalar_type(len(order)))[places][None]
            try:
                return images.decode_indices(content)
            except DataError:
                raise DataError(f"no class has the colour {tuple(int(unknown[0]).to_bytes(3))}") from None
        values = images.decode_indices(content)
        if values.dtype not in (np.uint8, np.uint16):
            raise DataError("its pixels are not whole numbers of 8 or 16 bits")
        return values


class Example(NamedTuple):
    image: str  # its path
    label: Any = 0  # a class or, from a list file, an array of numbers
    boxes: NDArray[np.float32] | None = None  # a row for each: class, left, top, right, bottom (0 to 1), difficult
    mask: str = ""  # its path
    coding: MaskCoding = MaskCoding()
    name: str = ""  # the image's path within its folder or list
    line: str = ""  # of a list file, as FILE:NUMBER

    def read_mask(self) -> Image:
        """The class of each pixel, as 1 x height x width."""
        if self.coding.drawn is None:
            return self.coding.read(self.mask)
        with located(f"the mask {self.mask!r}"):
            if not ((drawing := labelme.read(Path(self.mask))) and (header := read_header(self.image))):
                raise DataError("it or its image cannot be read")
            return drawing.mask(self.coding.drawn, header.size)


@dataclass(frozen=True)
class Dataset:
    kind: Kind
    classes: list[str]  # by label. With boxes, the first is the background
    splits: dict[str, list[Example]]  # some of SPLITS. An undivided folder has only "train"
    skipped: int = 0  # faulty examples that were left out

    def split(self, *wanted: str) -> list[Example]:
        """The examples of the first of these splits that it has."""
        return next((self.splits[name] for name in wanted if name in self.splits), [])
