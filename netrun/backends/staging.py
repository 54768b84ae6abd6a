"""The host memory that batches are made in. Once a GPU is open it is pinned, so that they go up with no other copy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from netrun import system

LARGE_BYTES = 1 << 16  # a smaller array takes no time to copy

_allocate: Callable[[int], NDArray[np.uint8]] | None = None


def use(allocate: Callable[[int], NDArray[np.uint8]] | None) -> None:
    """From now on, large arrays take their bytes from this function, which any thread may call."""
    global _allocate
    _allocate = allocate


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array to fill, upload, and never change afterwards."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if _allocate is None or size < LARGE_BYTES:
        return np.empty(shape, dtype)
    return _allocate(size).view(dtype).reshape(shape)


system.after_fork(lambda: use(None))
