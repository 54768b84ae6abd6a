"""Keeps the C-ordered NumPy array that Python sees in step with a backend's storage."""

import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.backends import Backend
from netrun.plan.graph import Array, Shape


class Tensor:
    """While there is a `mirror`, it holds the values; otherwise `array` does; with neither, every value is `default`.

    The mirror lasts as long as Python holds an array exported from it, and until the next pass after that.
    Where the storage is pinned, it is its own mirror.
    """

    def __init__(self, backend: Backend, shape: Shape, default: float = 0) -> None:
        self.backend, self.shape, self.default = backend, shape, default
        self.array: Array | None = None
        self.mirror: NDArray[Any] | None = None
        self.given = False  # whether a pass has taken the values as its input, and none has replaced them
        self.volatile = False  # whether a pass or a solver may write to the storage at any time
        self._pinned, self._writes = False, 0
        self._export: weakref.ref[NDArray[Any]] | None = None

    @property
    def version(self) -> object:
        """Equal to an earlier one only if a parameter's values are as they were then."""
        return object() if self.volatile else self._writes

    def pin(self, array: Array) -> None:
        """Use this storage for good. Python then gets the storage itself, where it can."""
        self.array, self._pinned = array, self.backend.xp is np and array.flags.c_contiguous and self.mirror is None

    def export(self) -> NDArray[Any]:
        exported = self._export() if self._export else None
        if exported is None:
            self._make_mirror()
            # Views of this array keep it alive, and not just the mirror, because its base is not an array.
            exported = np.asarray(memoryview(self.mirror))  # type: ignore[arg-type]
            self._export = weakref.ref(exported)
        return exported

    def read(self) -> NDArray[Any]:
        """The values, to look at now."""
        if self.mirror is not None:
            return self.mirror
        if self.array is None:
            return np.full(self.shape, self.default, self.backend.real)
        return self.backend.read(self.array)

    def write(self, values: ArrayLike) -> None:
        if self.mirror is not None:
            self.mirror[...] = values
        self.backend.write(self.array, values)
        self._writes += 1

    def replace(self, values: ArrayLike) -> None:
        """Take these values on the host, leaving the storage alone: a backward pass may still read that."""
        if self.mirror is None:
            self.mirror = np.empty(self.shape, self.backend.real)
        self.mirror[...], self.array = values, None

    def give(self, values: ArrayLike) -> None:
        """Take an input's values just before a forward pass, with as few copies as can be."""
        (self.write if self.given and self.array is not None else self.replace)(values)

    def enter(self, array: Array) -> None:
        """Before a pass that reads the values from `array`."""
        self.reshape(array.shape)
        if self.mirror is not None:
            if self.mirror is not array:
                self.backend.write(array, self.mirror)
            self._drop_idle_mirror()
        elif self.array is not array:
            self.backend.write(array, self.default if self.array is None else self.backend.read(self.array))
        self.array, self.given = array, True

    def leave(self, array: Array) -> None:
        """After a pass that wrote the values to `array`."""
        self.reshape(array.shape)  # an in-place layer may have changed it
        self.array, self.given = array, False
        if self.mirror is not None and not self._drop_idle_mirror() and self.mirror is not array:
            self.mirror[...] = self.backend.read(array)

    def vacate(self, keep: bool) -> None:
        """The storage is about to be put to another use."""
        if keep and self.array is not None:
            self._make_mirror()
        self.array = None

    def reshape(self, shape: Shape) -> None:
        """The values stay if their number does. Arrays exported so far no longer follow the blob."""
        if shape != self.shape:
            held = self.mirror is not None or (self.given and self.array is not None)
            same_count = held and math.prod(shape) == math.prod(self.shape)
            self.mirror = np.array(self.read(), order="C").reshape(shape) if same_count else None
            self.shape, self.array, self._export = shape, None, None

    def _make_mirror(self) -> None:
        if self.mirror is None:
            self.mirror = self.array if self._pinned else np.array(self.read(), order="C")

    def _drop_idle_mirror(self) -> bool:
        self._writes += 1  # for all that is known
        if self._export is None or self._export() is None:
            self.mirror = None
        return self.mirror is None
