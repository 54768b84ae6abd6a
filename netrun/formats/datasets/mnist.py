"""Reads the images and labels in MNIST's IDX files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netrun.errors import FileError
from netrun.formats.files import read_bytes


def holds_mnist(folder: Path) -> bool:
    return any(folder.glob("*-images[-.]idx3-ubyte*"))


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images and labels of the split "train" or "t10k"."""
    return read_files(_find(folder, f"{split}-images", 3), _find(folder, f"{split}-labels", 1))


def read_files(image_file: Path, label_file: Path) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    images, labels = _read(image_file, 3), _read(label_file, 1)
    if len(images) != len(labels) or not len(labels):
        raise FileError(f"{image_file} has {len(images)} images and {label_file} has {len(labels)} labels for them")
    return images, labels


def _find(folder: Path, stem: str, axes: int) -> Path:
    # Unpacking tools often turn the dash before "idx" into a dot.
    found = sorted(path for path in folder.glob(f"{stem}[-.]idx{axes}-ubyte*") if path.is_file())
    if not found:
        raise FileError(f"{folder} has no file {stem}-idx{axes}-ubyte or {stem}-idx{axes}-ubyte.gz")
    return found[0]


def _read(path: Path, axes: int) -> NDArray[np.uint8]:
    start = 4 + 4 * axes
    try:
        content = gzip.decompress(read_bytes(path)) if path.suffix == ".gz" else read_bytes(path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileError(f"cannot unpack {path}: {error}") from None
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) != start + math.prod(shape):
        raise FileError(f"{path} is not an MNIST-format file, or is cut short")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
