"""Changes an image's colours at random."""

import functools
import struct
from array import array
from collections.abc import Callable
from random import Random

import numpy as np

from netrun.errors import DataError, require
from netrun.formats.datasets.images import Image
from netrun.formats.schema import Message

Step = Callable[[Image], None]  # changes a contiguous image in place

GREY = 0.114, 0.587, 0.299  # the shares of blue, green and red


def check(distortion: Message, jitter: Message) -> None:
    """Raises an error unless a DistortionParameter and a ColorJitterParameter make sense."""
    for name in "contrast", "saturation":
        lower, upper = getattr(distortion, f"{name}_lower"), getattr(distortion, f"{name}_upper")
        require(0 <= lower <= upper, f"distort_param needs 0 <= {name}_lower <= {name}_upper")
    require(min(jitter.brightness, jitter.contrast, jitter.saturation) >= 0, "color_jitter_param has a negative field")
    require(0 <= jitter.hue <= 0.5, "color_jitter_param's hue must be from 0 to 0.5, which is half a turn")


def distortions(p: Message, random: Random) -> list[Step]:
    """SSD's steps, by a DistortionParameter. Its hues go from 0 to 180."""

    def drawn(chance: float, low: float, high: float, otherwise: float) -> float:
        return random.uniform(low, high) if random.random() < chance else otherwise

    offset = drawn(p.brightness_prob, -p.brightness_delta, p.brightness_delta, 0)
    gain = drawn(p.contrast_prob, p.contrast_lower, p.contrast_upper, 1)
    saturation = drawn(p.saturation_prob, p.saturation_lower, p.saturation_upper, 1)
    hue = drawn(p.hue_prob, -p.hue_delta, p.hue_delta, 0) / 180
    either_order: list[Step] = [functools.partial(blend, gain=gain)] * (gain != 1)
    either_order += [functools.partial(turn, saturation=saturation, hue=hue)] * ((saturation, hue) != (1, 0))
    steps: list[Step] = [functools.partial(blend, offset=offset)] * (offset != 0)
    steps += either_order[:: random.choice((1, -1))]
    if random.random() < p.random_order_prob:
        steps.append(functools.partial(_reorder, order=random.sample(range(3), 3)))
    return steps


def jitters(p: Message, random: Random) -> list[Step]:
    """The steps of torchvision's ColorJitter, by a ColorJitterParameter."""
    steps: list[Step] = [
        functools.partial(change, factor=random.uniform(max(1 - reach, 0), 1 + reach))
        for change, reach in ((brighten, p.brightness), (contrast, p.contrast), (saturate, p.saturation))
        if reach
    ]
    if p.hue:
        steps.append(functools.partial(turn, hue=random.uniform(-p.hue, p.hue)))
    random.shuffle(steps)
    return steps


def recolored(image: Image, steps: list[Step]) -> Image:
    if not steps:
        return image
    if image.dtype != np.uint8 or len(image) not in (1, 3):
        raise DataError("only the colours of 8-bit images with one or three channels can be changed; set force_color")
    image = image.copy()
    for step in steps:
        step(image)
    return image


def brighten(image: Image, factor: float) -> None:
    blend(image, factor)


def contrast(image: Image, factor: float) -> None:
    means = image.sum(2, np.uint32).sum(1) / image[0].size
    blend(image, factor, offset=(1 - factor) * float((means * GREY).sum()))


def saturate(image: Image, factor: float) -> None:
    blend(image, factor, grey=1 - factor)


def blend(image: Image, gain: float = 1, grey: float = 0, offset: float = 0) -> None:
    """x = gain * x + grey * (the pixel's grey) + offset."""
    _run("blend", image, gain, grey, offset)


def turn(image: Image, saturation: float = 1, hue: float = 0) -> None:
    """Multiplies HSV's saturation, and adds a share of a whole turn to its hue."""
    _run("turn", image, saturation, hue % 1 * 6)


def _reorder(image: Image, order: list[int]) -> None:
    if len(image) == 3:
        image[...] = image[order]


def _run(kernel: str, image: Image, *numbers: float) -> None:
    from netrun.backends.cpu import image_colors  # late, as Numba is slow to import

    start, size = image.ctypes.data, image[0].size
    step = size if len(image) == 3 else 0
    arguments = array("B", struct.pack(f"4q{len(numbers)}d", start, start + step, start + 2 * step, size, *numbers))
    getattr(image_colors, kernel).call(arguments.buffer_info()[0] // 8)
