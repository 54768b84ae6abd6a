"""Decodes and encodes images with Pillow. The pixels are those that Caffe gets from OpenCV, so colours are BGR."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from netrun.errors import DataError, require
from netrun.formats.datasets.plain_images import JPEG_START, Decoded, decode_plain

Image = NDArray[Any]  # channels x height x width, uint8 or float32

JPEG_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker, and the length that follows it
_FILLER_BYTES = b"\x55\xaa\x00\xe7\x33\xcc\x0f\xf0"
_RESTART_INTERVAL, _FIRST_RESTART = b"\xff\xdd", 0xD0
_FRAMES, _SCAN = b"\xc0\xc1\xc2\xc9\xca", b"\xda"

_FORMATS = "JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "GIF", "SUN", "AVIF"  # those that OpenCV has too
_DAMAGE = OSError, ValueError, SyntaxError, EOFError, struct.error, PIL.Image.DecompressionBombError
_ORIENTATION = 0x112  # the EXIF tag
_LUMA, _PNG_LUMA = (9798, 19234, 3736), (9797, 19234, 3737)  # red, green and blue, in 32768ths


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path takes as long to make as the read)
            return file.read()
    except OSError as error:
        raise DataError(f"cannot read its image: {error.strerror}") from None


def decode(content: bytes, color: bool | None = None) -> Image:
    """Returns an image file's pixels. `color` forces them to BGR (True) or grey (False)."""
    image = decode_any_depth(content, color)
    if image.dtype != np.uint8:
        raise DataError("its image has more than 8 bits a channel; set force_color or force_gray to convert it")
    return image


def decode_any_depth(content: bytes, color: bool | None = None) -> Image:
    """Like `decode`, but a deeper image that nothing forces has a wider type. Its colours keep only their high byte."""
    image = _pixels(content, color)
    if image is None and content.startswith(JPEG_START):
        image = _unfinished_jpeg(content, color)
    if image is None:
        raise DataError("its image cannot be decoded")
    return image


def decode_indices(content: bytes) -> Image:
    """Returns a mask's one channel: the indices of a palette image, or the values of a grey one."""
    try:
        with _open(content) as file:
            if file.mode in ("P", "PA", "1"):
                return np.atleast_3d(np.asarray(file))[None, ..., 0].astype(np.uint8)
    except _DAMAGE:
        raise DataError("its image cannot be decoded") from None
    image = decode_any_depth(content)
    if (image[:3] != image[0]).any():
        raise DataError("its image has colours but no palette, so its pixels are not class numbers")
    return image[:1]


def encode(image: Image, extension: str, quality: int = 95) -> bytes:
    """Returns the file of a grey, BGR or BGRA image. `quality` is a JPEG's; WebP is lossless."""
    kind = PIL.Image.registered_extensions().get(f".{extension.lower()}")
    require(kind in _FORMATS, f"images cannot be encoded as {extension!r}; use png or jpg")
    pixels = image[0] if len(image) == 1 else np.dstack([*image[2::-1], *image[3:]])
    options: Any = {"JPEG": {"quality": quality}, "PNG": {"compress_level": 1}, "WEBP": {"lossless": True}}
    try:
        return _saved(PIL.Image.fromarray(pixels), str(kind), **options.get(str(kind), {}))
    except (OSError, ValueError, TypeError):
        raise DataError(f"its image cannot be encoded as {extension}") from None


def encode_indices(mask: Image, palette: NDArray[np.uint8]) -> bytes:
    """Returns a PNG of an 8-bit mask. Each row of the palette is the red, green and blue of one index."""
    picture = PIL.Image.fromarray(mask[0])
    picture.putpalette(palette.tobytes().ljust(3 * 256, b"\0"))  # with fewer colours, high indices would lose bits
    return _saved(picture, "PNG")


def _saved(picture: PIL.Image.Image, kind: str, **options: Any) -> bytes:
    picture.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def _open(content: bytes) -> Any:
    PIL.Image.init()
    return PIL.Image.open(BytesIO(content), formats=[kind for kind in _FORMATS if kind in PIL.Image.OPEN])


def _pixels(content: bytes, color: bool | None) -> Image | None:
    try:
        pixels, exif = decode_plain(content, color) or _decode_any(content, color)
    except _DAMAGE:
        return None
    image = pixels.transpose(2, 0, 1)
    if color is None:
        return image[[2, 1, 0, 3]] if len(image) == 4 else image[::-1]
    image = _upright(image, exif) if exif else image
    return image.repeat(3, 0) if color and len(image) == 1 else image[2::-1]


def _decode_any(content: bytes, color: bool | None) -> Decoded:
    file = _open(content)
    deep = any(";16" in str(tile[3]) and "BGR" not in str(tile[3]) for tile in file.tile)  # 16 bits for each channel
    if color is False and file.mode == "RGB":
        file.draft("L", None)  # a JPEG holds its own grey
    pixels: NDArray[Any]
    if file.mode == "CMYK" and file.format != "TIFF":
        inks = np.asarray(file).astype(np.uint16)
        pixels = (255 - inks[..., 3:] - (inks[..., :3] * (255 - inks[..., 3:]) >> 8)).astype(np.uint8)
    elif file.mode.startswith(("I", "F")):
        pixels = np.asarray(file)[..., None]
        pixels = pixels if color is None else (pixels // 256).clip(0, 255).astype(np.uint8)
    else:
        grey = file.mode in ("1", "L")
        pixels = np.atleast_3d(file.convert("L" if grey else "RGBA" if file.has_transparency_data else "RGB"))
        if file.format == "TIFF" and file.mode == "RGBA":  # libtiff blends it with black
            pixels = np.asarray(file.convert("RGBa"))
        pixels = pixels.astype(np.uint16) << 8 if deep and color is None else pixels
    if color is False and pixels.shape[2] > 1:
        pixels = _png_grey(pixels, file.info) if file.format == "PNG" else _weighted(pixels, _LUMA, 2**14)
    return Decoded(pixels, b"" if file.format == "TIFF" else file.info.get("exif", b""))  # Pillow turns a TIFF itself


def _weighted(pixels: NDArray[Any], weights: tuple[int, ...], rounding: int) -> NDArray[np.uint8]:
    total = sum(pixels[..., [channel]] * np.int32(weight) for channel, weight in enumerate(weights))
    return np.right_shift(total + rounding, 15).astype(np.uint8)


def _png_grey(pixels: NDArray[Any], info: dict[str, Any]) -> NDArray[np.uint8]:
    """libpng's grey, which is mixed in linear light if the file states a gamma."""
    gamma = 0.45455 if "srgb" in info else info.get("gamma") or 1
    if abs(gamma - 1) < 0.05:
        return _weighted(pixels, _PNG_LUMA, 0)
    to_linear, back = ((255 * np.linspace(0, 1, 256) ** power + 0.5).astype(np.uint8) for power in (1 / gamma, gamma))
    red, green, blue = np.dsplit(pixels[..., :3], 3)
    return np.where((red == green) & (red == blue), red, back[_weighted(to_linear[pixels], _PNG_LUMA, 2**14)])


def _upright(image: Image, exif: bytes) -> Image:
    tags, orientation = PIL.Image.Exif(), None
    with suppress(*_DAMAGE):
        tags.load(exif)
        orientation = tags.get(_ORIENTATION)
    image = image.swapaxes(1, 2) if orientation in (5, 6, 7, 8) else image
    return image[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _unfinished_jpeg(content: bytes, color: bool | None) -> Image | None:
    """Decodes a JPEG that lacks its end marker, which some writers leave out. Raises an error if it lacks more.

    The decoder tells: filler before the marker changes its picture only if it still wants data. It does not notice a
    missing scan, so those are counted.
    """
    content = content.rstrip(b"\xff")  # it would make a marker of what follows
    pixels = _pixels(content + JPEG_END, color)
    filled = (_pixels(content + filler + JPEG_END, color) for filler in _fillers(content))
    if pixels is not None and (
        _lacks_a_scan(content) or any(other is None or (other != pixels).any() for other in filled)
    ):
        raise DataError("its image is cut short")
    return pixels


def _fillers(content: bytes) -> list[bytes]:
    """Returns bytes that a decoder may take for more data. It may be waiting for any of eight restart markers."""
    runs = [bytes([byte]) * 4096 for byte in _FILLER_BYTES]  # each outlasts any blocks beyond the edge of the picture
    if _RESTART_INTERVAL not in content:
        return runs[:2]
    return [run + bytes([0xFF, marker]) + run for marker, run in enumerate(runs, _FIRST_RESTART)]


def _lacks_a_scan(content: bytes) -> bool:
    """Whether some of the components' 64 coefficients lack bits. Each scan of a progressive JPEG brings some."""
    lacking = set[tuple[int, int]]()
    for marker, fields in _segments(content):
        if marker in _FRAMES:
            lacking = {(component, k) for component in fields[6::3] for k in range(64)}
        elif marker == _SCAN and len(fields) >= 6:
            first, last, bits = fields[-3:]
            if not bits & 15:  # it goes down to the lowest bit
                lacking -= {(component, k) for component in fields[1:-3:2] for k in range(first, last + 1)}
    return bool(lacking)


def _segments(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The marker and the fields of each one that has data after it."""
    end = 0
    while (found := _SEGMENT.search(content, end)) and (end := found.end(1) + int.from_bytes(found[2])) < len(content):
        yield found[1], content[found.end() : end]
