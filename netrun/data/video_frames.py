"""Videos that are folders of frames, sampled and cropped as for temporal segment networks (TSN)."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from netrun import randomness
from netrun.data.batches import Place
from netrun.data.images import OrderedImages
from netrun.data.resizing import resize
from netrun.errors import DataError, FileError, located, require, shape_text
from netrun.formats.datasets import images, lists
from netrun.formats.datasets.images import Image
from netrun.formats.datasets.targets import Sample
from netrun.formats.schema import Message

_RATIOS = 1, 0.875, 0.75, 0.66  # of a crop's sides to the frame's shorter one
# Where a crop may start, in quarters of the room that it leaves: the corners and the centre, and then more.
_STARTS = (0, 0), (0, 4), (4, 0), (4, 4), (2, 2), (0, 2), (4, 2), (2, 0), (2, 4), (1, 1), (1, 3), (3, 1), (3, 3)


class Video(NamedTuple):
    folder: str
    frames: int
    label: int
    line: int
    seed: int = 0  # of its draws, this time round


class Videos(OrderedImages[Video]):
    """A list's videos, each as one image whose channels are those of a few frames from each of its segments."""

    one_by_one = True

    def __init__(self, path: Path, p: Message, transform: Message, training: bool) -> None:
        super().__init__(p.shuffle)
        self._path, self._p, self._transform, self._training = path, p, transform, training
        self._videos = [self._parsed(*line) for line in lists.read_lines(path)]
        self._root = lists.find_root("", self._videos[0].folder, path)
        self._flow = p.modality == p.FLOW
        self._pattern = p.name_pattern or ("flow_%c_%04d.jpg" if self._flow else "image_%04d.jpg")
        require(
            re.fullmatch("[^%]*%c" * self._flow + r"[^%]*%0?\d?d[^%]*", self._pattern),
            f"name_pattern needs {'%c for x or y, and then ' * self._flow}%d for the frame's number",
        )
        self.crops = training and bool(transform.crop_size) and (transform.multi_scale or transform.fix_crop)
        self.mirrors = transform.mirror and transform.is_flow

    def _parsed(self, number: int, line: str) -> Video:
        if not (found := re.fullmatch(r"(.+?)\s+(\d{1,9})\s+(-?\d{1,9})", line)):
            raise FileError(f"{self._path}:{number}: expected a folder, its frames and a label, but got {line[:200]!r}")
        return Video(found[1], int(found[2]), int(found[3]), number)

    @property
    def size(self) -> int:
        return len(self._videos)

    def numbered(self, numbers: Sequence[int]) -> list[Video]:
        return [self._videos[number] for number in numbers]

    def find(self, start: Place, count: int, seed: int) -> tuple[list[Video], bytes]:
        videos, key = super().find(start, count, seed)
        places = enumerate(videos, start.position)
        return [video._replace(seed=randomness.derive("frames", seed, at)) for at, video in places], key

    def name(self, record: Video) -> str:
        return f"{self._root + record.folder!r} ({self._path}:{record.line})"

    def load(self, record: Video) -> Sample:
        p, random, share = self._p, Random(record.seed), record.frames // self._p.num_segments
        room = share - p.new_length + 1
        starts = [
            segment * share + (random.randrange(room) if self._training else room // 2) if room > 0 else 0
            for segment in range(p.num_segments)
        ]
        frames = [self._frame(record, start + n) for start in starts for n in range(1, p.new_length + 1)]
        planes = list(itertools.chain(*frames))
        if len({plane.shape for plane in planes}) > 1:
            raise DataError("its frames differ in size; give new_height and new_width")
        clip = np.stack(planes)
        clip = self._cropped(clip, random) if self.crops else clip
        clip = clip.reshape(p.num_segments, p.new_length, -1, *clip.shape[1:])
        if self.mirrors and random.random() < 0.5:  # the motion to the right becomes one to the left
            clip = clip[..., ::-1].copy()
            clip[:, :, 0] = 255 - clip[:, :, 0]
        return (clip.swapaxes(1, 2) if p.length_first else clip).reshape(-1, *clip.shape[3:]), record.label

    def _frame(self, video: Video, number: int) -> list[Image]:
        """Its planes: the colours, or the flow along x and y."""
        p, planes = self._p, list[Image]()
        for name in [self._pattern % (axis, number) for axis in "xy"] if self._flow else [self._pattern % number]:
            with located(repr(name)):
                image = images.decode(
                    images.read(f"{self._root}{video.folder}/{name}"), not (self._flow or p.grayscale)
                )
            planes.extend(resize(image, p.new_height, p.new_width))
        return planes

    def _cropped(self, clip: Image, random: Random) -> Image:
        t, side, sides = self._transform, self._transform.crop_size, clip.shape[1:]
        if side > min(sides):
            raise DataError(f"its frames are {shape_text(sides)}, too small for a crop_size of {side}")
        lengths = [max(int(min(sides) * ratio), 1) for ratio in t.scale_ratios or _RATIOS] if t.multi_scale else [side]
        lengths = [side if abs(length - side) < 3 else length for length in lengths]
        pairs = itertools.product(enumerate(lengths), repeat=2)
        height, width = size = random.choice([(h, w) for (i, h), (j, w) in pairs if abs(i - j) <= t.max_distort])
        room = np.subtract(sides, size)
        if t.fix_crop:
            top, left = room // 4 * random.choice(_STARTS if t.more_fix_crop else _STARTS[:5])
        else:
            top, left = (random.randint(0, each) for each in room.tolist())
        return np.concatenate(
            [resize(plane[None, top : top + height, left : left + width], side, side) for plane in clip]
        )
