"""The kernels that change an image's colours in place, for `data/augmentation/colors.py`.

Like those that resize, they take byte addresses, and are called by whichever thread loads the image.
"""

from typing import NamedTuple

from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Vector, load_bytes, splat, store_low_bytes, to_bits, where

_ROUNDING = 2.0**23  # a float this large has whole numbers in its low bits


class Planes(NamedTuple):
    """The addresses of an image's channels, which are all one in a grey image, and the pixels in each."""

    blue: int
    green: int
    red: int
    size: int


class Blend(NamedTuple):
    image: Planes
    gain: float
    grey: float
    offset: float


class Turn(NamedTuple):
    image: Planes
    saturation: float
    hue: float  # from 0 to 6, which is a whole turn


@Kernel
def blend(arguments: int) -> None:
    """x = gain * x + grey * (the pixel's grey) + offset."""
    p = unpack(Blend, arguments)
    for at in range(0, p.image.size, LANES):
        blue, green, red = _load(p.image, at)
        rest = p.grey * (0.114 * blue + 0.587 * green + 0.299 * red) + p.offset
        _store(p.image, at, p.gain * blue + rest, p.gain * green + rest, p.gain * red + rest)


@Kernel
def turn(arguments: int) -> None:
    """Multiplies the saturation and adds to the hue, in HSV."""
    p = unpack(Turn, arguments)
    for at in range(0, p.image.size, LANES):
        blue, green, red = _load(p.image, at)
        value = _most(blue, _most(green, red))
        chroma = value - _least(blue, _least(green, red))
        lean = where(red == value, green - blue, where(green == value, blue - red, red - green))
        sector = where(red == value, splat(0.0), where(green == value, splat(2.0), splat(4.0)))
        hue = sector + lean / _most(chroma, splat(1.0)) + p.hue
        chroma = _least(chroma * p.saturation, value)
        blue, green, red = _lack(hue + 1), _lack(hue + 3), _lack(hue + 5)
        _store(p.image, at, value - chroma * blue, value - chroma * green, value - chroma * red)


@inline
def _lack(hue: Vector) -> Vector:
    """The share of the chroma by which a channel is below the brightest. It starts to fall where this hue is 0."""
    hue = hue - where(hue < 6, splat(0.0), where(hue < 12, splat(6.0), splat(12.0)))
    return _most(_least(_least(hue, 4 - hue), splat(1.0)), splat(0.0))


@inline
def _load(image: Planes, at: int) -> tuple[Vector, Vector, Vector]:
    count = min(LANES, image.size - at)
    return load_bytes(image.blue + at, count), load_bytes(image.green + at, count), load_bytes(image.red + at, count)


@inline
def _store(image: Planes, at: int, blue: Vector, green: Vector, red: Vector) -> None:
    for address, values in (image.blue, blue), (image.green, green), (image.red, red):
        rounded = _least(_most(values, splat(0.0)), splat(255.0)) + _ROUNDING
        store_low_bytes(address + at, to_bits(rounded), min(LANES, image.size - at))


@inline
def _least(x: Vector, y: Vector) -> Vector:
    return where(x < y, x, y)


@inline
def _most(x: Vector, y: Vector) -> Vector:
    return where(x > y, x, y)
