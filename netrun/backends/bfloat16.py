"""bfloat16 on the host, as the uint16 that holds a float32's upper half."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

STORED = np.dtype(np.uint16)


def widen(stored: NDArray[np.uint16]) -> NDArray[np.float32]:
    return np.asarray(stored.astype(np.uint32) << 16).view(np.float32)


def narrow(values: ArrayLike) -> NDArray[np.uint16]:
    """To the nearest, and in a tie to the even one."""
    floats = np.asarray(values, np.float32)
    bits = floats.view(np.uint32).astype(np.int64)
    return np.where(np.isnan(floats), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(STORED)
