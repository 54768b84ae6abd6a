"""Image files for tests. Arrays are height x width, or height x width x BGR(A)."""

import struct
import zlib
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from netrun.data.resizing import resize


def encoded(pixels, extension=".png"):
    if pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.shape[2] > 1 else pixels[..., 0]
    if pixels.ndim == 3 and pixels.dtype == np.uint16:
        return _deep_png(pixels)
    Image.fromarray(pixels).save(file := BytesIO(), Image.registered_extensions()[extension.lower()], quality=95)
    return file.getvalue()


def write_image(path, pixels):
    Path(path).write_bytes(encoded(pixels, Path(path).suffix))


def read_image(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))[..., ::-1]


def resized(pixels, height, width):
    """By the data layers' own rule, which data/test_opencv_pixels.py holds to OpenCV's."""
    result = resize(np.atleast_3d(pixels).transpose(2, 0, 1), height, width).transpose(1, 2, 0)
    return result.reshape(height, width, *pixels.shape[2:]).copy()


def _deep_png(rgb):
    """Pillow writes no 16-bit colour."""
    header = struct.pack(">IIBBBBB", rgb.shape[1], rgb.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in rgb))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
