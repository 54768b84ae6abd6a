"""Reads the images and labels in the binary version of CIFAR-10 and CIFAR-100."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netrun.errors import FileError
from netrun.formats.files import read_bytes

SHAPE, PIXELS = (3, 32, 32), 3 * 32 * 32
_CIFAR_10 = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}


def holds_cifar(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("data_batch_1.bin", "test_batch.bin", "train.bin", "test.bin"))


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images, which are RGB, and the labels of the split "train" or "test". CIFAR-100's are the fine ones."""
    names, labels = ([f"{split}.bin"], 2) if (folder / f"{split}.bin").exists() else (_CIFAR_10[split], 1)
    records = np.concatenate([_read(folder / name, labels + PIXELS) for name in names])
    return records[:, labels:].reshape(-1, *SHAPE), records[:, labels - 1]


def _read(path: Path, record_size: int) -> NDArray[np.uint8]:
    content = read_bytes(path)
    if len(content) % record_size:
        raise FileError(f"{path} is not a CIFAR file, or is cut short")
    return np.frombuffer(content, np.uint8).reshape(-1, record_size)
