"""Boxes in images, drawn at random and warped to a square, as R-CNN trains on them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from netrun.data.batches import Batch, Place, draws
from netrun.data.images import ImageBatcher, Images
from netrun.data.resizing import resize
from netrun.errors import DataError, require, shape_text
from netrun.formats.datasets import images, lists
from netrun.formats.datasets.images import Image
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats

_real = np.float32  # the roundings below depend on it


class Drawn(NamedTuple):
    path: str
    line: int
    label: int
    box: list[int]
    mirrored: bool


class _Span(NamedTuple):
    """Along one axis: the pixels to take from the image, and where in the square they go."""

    source: slice
    target: slice


class WindowImages(Images[Drawn]):
    """The windows that `p`, a WindowDataParameter, lists. What lies beyond an image is taken from `fill`, a square."""

    one_by_one = True

    def __init__(self, path: Path, named_in: Path, p: Message, mirror: bool, fill: Floats) -> None:
        self._path, self._mirror, self._fill, self._side = path, mirror, fill.astype(np.float32), fill.shape[-1]
        self._context, self._square, self._batch_size = p.context_pad, p.crop_mode == "square", p.batch_size
        self._growth = _real(self._side / (self._side - 2 * self._context))
        self._backgrounds = p.batch_size - int(p.batch_size * _real(p.fg_fraction))  # in a batch
        self._images, windows = lists.read_windows(path)
        foreground = windows["overlap"] >= p.fg_threshold
        self._foreground = windows[foreground]
        self._background = windows[~foreground & (windows["overlap"] < p.bg_threshold)]
        self._background["label"] = 0
        for line in self._foreground["line"][self._foreground["label"] < 1]:
            raise DataError(f"{path}:{line}: a window that reaches fg_threshold needs a label above 0")
        require(len(self._background) or not self._backgrounds, f"no window in {path} is below bg_threshold")
        require(len(self._foreground) or self._backgrounds == p.batch_size, f"no window in {path} reaches fg_threshold")
        self._root = lists.find_root(p.root_folder, self._images[0], named_in if p.root_folder else path)

    @property
    def size(self) -> int:
        return len(self._foreground) + len(self._background)

    def find(self, start: Place, count: int, seed: int) -> tuple[list[Drawn], bytes]:
        drawn = []
        for position, (choice, flip) in enumerate(draws(seed, start.position, count, 2).tolist(), start.position):
            windows = self._background if position % self._batch_size < self._backgrounds else self._foreground
            image, line, label, _, box = windows.item(choice % len(windows))
            mirrored = self._mirror and bool(flip & 1)
            drawn.append(Drawn(self._root + self._images[image], line, label, box.tolist(), mirrored))
        return drawn, b""

    def load(self, record: Drawn) -> tuple[Image, int]:
        image = images.decode(images.read(record.path), color=True)
        left, top, right, bottom = record.box
        height, width = bottom - top + 1, right - left + 1
        if min(height, width) < 1:
            raise DataError("its x2 or y2 is below its x1 or y1")
        longer = max(height, width) if self._square else 0
        rows = self._span(top, height, longer, image.shape[1], mirrored=False)
        columns = self._span(left, width, longer, image.shape[2], record.mirrored)
        if not (rows and columns):
            raise DataError(f"it lies outside its image, which is {shape_text(image.shape[1:])}")
        square = self._fill.copy()
        if (target := square[:, rows.target, columns.target]).size:
            warped = resize(image[:, rows.source, columns.source], *target.shape[1:])
            target[...] = warped[..., ::-1] if record.mirrored else warped
        return square, record.label

    def name(self, record: Drawn) -> str:
        return f"a window in {record.path!r} ({self._path}:{record.line})"

    def _span(self, start: int, length: int, least: int, limit: int, mirrored: bool) -> _Span | None:
        side, stop = self._side, start + length
        if self._context or self._square:
            # The box grows about its centre, so that the context takes `context_pad` pixels of the square on each side.
            reach, centre = max(length, least) / 2 * self._growth, start + length / 2
            start, stop = _round(centre - reach), _round(centre + reach) + 1
        first, last = max(start, 0), min(stop, limit)
        if first >= last:
            return None
        scale = _real(side / (stop - start))
        offset = _round((stop - last if mirrored else first - start) * scale)
        return _Span(slice(first, last), slice(offset, offset + _round((last - first) * scale)))


class WindowBatcher:
    """Makes batches of windows, which all have one view: they are warped and mirrored before the mean is taken off."""

    def __init__(self, windows: WindowImages, corner: tuple[int, int]) -> None:
        self._batcher, self._corner = ImageBatcher(windows), corner
        self.size, self.place_at = windows.size, windows.place_at

    def make(self, start: Place, count: int, seed: int) -> Batch:
        batch = self._batcher.make(start, count, seed)
        batch.arrays[1][:, :2] = self._corner
        return batch


def _round(value: np.float32) -> int:
    """Halves go away from zero."""
    exact = float(value)
    return int(exact + 0.5 if exact > 0 else exact - 0.5)
