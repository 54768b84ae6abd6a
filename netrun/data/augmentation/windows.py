"""Draws the part of an image that a sample shows."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray

from netrun.data.batches import draws
from netrun.data.samples import Window
from netrun.errors import require
from netrun.formats.schema import Message

MOST_TRIALS = 10_000  # of all a layer's samplers together
# Each measure is the overlap of a window and a box, over this sum of the window's area, the box's and the overlap.
_MEASURES = {"jaccard_overlap": (1, 1, -1), "sample_coverage": (1, 0, 0), "object_coverage": (0, 1, 0)}


def expanded(height: int, width: int, p: Message, random: Random) -> Window:
    """A canvas that has the image somewhere on it, by an ExpansionParameter."""
    ratio = random.uniform(1, p.max_expand_ratio) if random.random() < p.prob else 1
    rows, columns = int(height * ratio), int(width * ratio)
    return Window(-int(random.random() * (rows - height)), -int(random.random() * (columns - width)), rows, columns)


def placed(height: int, width: int, rows: int, columns: int, random: Random | None) -> Window:
    """A window of so many rows and columns, anywhere in the image, or without `random` at its centre."""
    if random:
        return Window(random.randint(0, height - rows), random.randint(0, width - columns), rows, columns)
    return Window((height - rows) // 2, (width - columns) // 2, rows, columns)


def any_aspect(height: int, width: int, p: Message, random: Random) -> Window:
    """A window of random area and shape, by a RandomAspectRatioParameter, as in torchvision's RandomResizedCrop."""
    bound = abs(math.log(p.aspect_ratio_change))
    for _ in range(p.max_attempt):
        area = height * width * random.uniform(p.min_area_ratio, p.max_area_ratio)
        aspect = math.exp(random.uniform(-bound, bound))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return placed(height, width, rows, columns, random)
    widest = math.exp(bound)
    return placed(height, width, min(height, round(width * widest)), min(width, round(height * widest)), None)


class BoxSamplers:
    """SSD's BatchSamplers. Each tries windows until enough of them overlap a box as it asks, and one of all is taken.

    Every trial of every sampler is made at once, in arrays that have a row for each.
    """

    def __init__(self, samplers: Sequence[Message]) -> None:
        rows, self._stretches = list[tuple[float, ...]](), list[tuple[int, int, int]]()
        for each in filter(lambda each: each.use_original_image, samplers):
            p, most = each.sampler, each.max_sample if each.HasField("max_sample") else each.max_trials
            require(0 < p.min_scale <= p.max_scale <= 1, "a sampler needs 0 < min_scale <= max_scale <= 1")
            require(
                0 < p.min_aspect_ratio <= p.max_aspect_ratio < math.inf,
                "a sampler needs 0 < min_aspect_ratio <= max_aspect_ratio",
            )
            constraint = _constraint(each.sample_constraint)
            trials = each.max_trials if constraint else min(most, each.max_trials)
            require(len(rows) + trials <= MOST_TRIALS, f"the samplers' max_trials add up to over {MOST_TRIALS:,}")
            self._stretches.append((len(rows), len(rows) + trials, most))
            ranges = p.min_scale, p.min_aspect_ratio, p.max_scale, p.max_aspect_ratio
            rows += [(*ranges, not constraint, *(constraint or (0, 0, 1, 0, 0)))] * trials
        table = np.array(rows, np.float32).reshape(-1, 10).T.copy()
        self._least, self._range, self._free = table[:2], table[2:4] - table[:2], table[4] > 0
        self._low, self._high, *self._weights = table[5:]

    def draw(self, canvas: Window, corners: NDArray[np.float32], random: Random) -> Window:
        """A part of the canvas, or all of it if no trial passes. `corners` are the boxes', as fractions of it."""
        numbers = draws(random.getrandbits(32), 0, 4, len(self._free)).astype(np.float32) * np.float32(2**-32)
        scale, aspect = self._least + self._range * numbers[:2]
        area = scale * scale
        root = np.sqrt(np.minimum(np.maximum(aspect, area), 1 / area))
        sides = np.minimum([scale * root, scale / root], 1)
        starts = numbers[2:] * (1 - sides)
        first, last = corners[:, :2, None], corners[:, 2:, None]
        shared = np.maximum(np.minimum(last, starts + sides) - np.maximum(first, starts), 0)
        overlap, (of_window, of_box, of_overlap) = shared[:, 0] * shared[:, 1], self._weights
        whole = of_window * area + of_box * (last - first).prod(1) + of_overlap * overlap
        measure = overlap / np.maximum(whole, np.float32(1e-30))
        passed = ((measure >= self._low) & (measure <= self._high)).any(0) | self._free
        found = [start + at for start, stop, most in self._stretches for at in passed[start:stop].nonzero()[0][:most]]
        if not found:
            return canvas
        trial = random.choice(found)
        (left, top), (width, height) = starts[:, trial].tolist(), sides[:, trial].tolist()
        corner = canvas.top + int(top * canvas.height), canvas.left + int(left * canvas.width)
        return Window(*corner, max(int(height * canvas.height), 1), max(int(width * canvas.width), 1))


def _constraint(p: Message) -> tuple[float, ...]:
    """The bounds and the weights of a SampleConstraint's first measure. The fork lets any window pass the others."""
    for name, weights in _MEASURES.items():
        if p.HasField(f"min_{name}") or p.HasField(f"max_{name}"):
            most = getattr(p, f"max_{name}") if p.HasField(f"max_{name}") else math.inf
            return getattr(p, f"min_{name}"), most, *weights
    return ()
