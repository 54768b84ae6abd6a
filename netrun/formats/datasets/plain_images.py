"""Decodes the commonest JPEGs and PNGs straight into arrays.

`PIL.Image.open` reads every header in Python, and NumPy then copies the pixels twice, all under the interpreter's lock.
For a small image that takes longer than the decoding. Here Pillow's decoders are only told the size.
"""

import struct
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

JPEG_START, PNG_START = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
MOST_PIXELS = 2**26  # a header that claims more is left to Pillow's own checks

_HUFFMAN_FRAMES, _EXIF = b"\xc0\xc1\xc2", 0xE1
_TABLES_AND_NOTES = bytes([0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)])
_PNG_MODES = {0: "L", 2: "RGB", 6: "RGBA"}


class Decoded(NamedTuple):
    pixels: NDArray[Any]  # height x width x (grey, RGB or RGBA)
    exif: bytes = b""


def decode_plain(content: bytes, color: bool | None) -> Decoded | None:
    """Returns None for any other file. Raises ValueError for a damaged one."""
    if content.startswith(JPEG_START):
        return _jpeg(content, color)
    return _png(content, color) if content.startswith(PNG_START) else None


def _jpeg(content: bytes, color: bool | None) -> Decoded | None:
    """The decoder trusts the size that it is told, so nothing may lie between the segments that could hide another."""
    start, exif = len(JPEG_START), b""
    while start + 10 < len(content):
        prefix, marker, length, bits, height, width, components = struct.unpack_from(">BBHBHHB", content, start)
        if prefix != 0xFF or length < 2:
            break
        if marker in _HUFFMAN_FRAMES and bits == 8 and components in (1, 3) and 0 < height * width <= MOST_PIXELS:
            mode = "L" if components == 1 or color is False else "RGB"
            return Decoded(_decode(content, height, width, "jpeg", mode, ""), exif)
        if marker not in _TABLES_AND_NOTES:
            break
        if marker == _EXIF and not exif and content.startswith(b"Exif", start + 4):
            exif = content[start + 4 : start + 2 + length]
        start += 2 + length
    return None


def _png(content: bytes, color: bool | None) -> Decoded | None:
    start, chunks = len(PNG_START), dict[bytes, list[bytes]]()
    while start + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        chunks.setdefault(name, []).append(content[start + 8 : start + 8 + length])
        start += 12 + length
    if not chunks.keys() >= {b"IHDR", b"IDAT", b"IEND"} or chunks.keys() & {b"tRNS", b"eXIf"}:
        return None
    width, height, bits, kind, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"][0])
    if bits != 8 or interlaced or kind not in _PNG_MODES or not 0 < height * width <= MOST_PIXELS:
        return None
    if kind and color is False:  # its grey depends on other chunks
        return None
    return Decoded(_decode(b"".join(chunks[b"IDAT"]), height, width, "zip", _PNG_MODES[kind]))


def _decode(data: bytes, height: int, width: int, decoder: str, mode: str, *options: str) -> NDArray[np.uint8]:
    stored = "RGBX" if mode == "RGB" else mode  # as Pillow keeps it, and so can write it in place
    pixels = np.zeros((height, width, len(stored)), np.uint8)
    image = PIL.Image.frombuffer(stored, (width, height), pixels, "raw", stored, 0, 1)
    image.frombytes(data, decoder, mode, *options)
    return pixels[..., : len(mode)]
