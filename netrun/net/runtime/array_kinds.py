"""The tensors of blobs that are more than memory: constants under in-place layers, and other names for a bottom."""

import math
from typing import Any

from numpy.typing import ArrayLike, NDArray

from netrun.net.runtime.synced_array import Loose, Tensor, same_bits
from netrun.plan.graph import Array, Shape


class Overwritten(Tensor):
    """A source's top that later layers work on in place. Until Python writes to it, each pass starts from the default.

    An edit is told by comparing the mirror with what it was made to show.
    """

    _written = False
    _shown: NDArray[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"from_python": self._was_written()}

    def take(self, other: Tensor) -> None:
        super().take(other)
        self._written = isinstance(other, Loose) and other.from_python
        self._show()

    def refill(self) -> None:
        if not self._was_written():
            self.array = None
            if self.mirror is not None:
                self.mirror[...] = self.default
                self._show()

    def write(self, values: ArrayLike) -> None:
        self._written = True
        super().write(values)

    def replace(self, values: ArrayLike) -> None:
        self._written = True
        super().replace(values)

    def enter(self, array: Array) -> None:
        self._was_written()
        super().enter(array)

    def leave(self, array: Array) -> None:
        super().leave(array)
        self._show()

    def before_host_layer(self) -> None:
        self._was_written()
        super().before_host_layer()

    def after_host_layer(self) -> None:
        self._show()

    def reshape(self, shape: Shape, as_caffe: bool = False) -> None:
        if shape != self.shape:
            self._was_written()
            super().reshape(shape, as_caffe)
            self._show()

    def _was_written(self) -> bool:
        if self.mirror is not None and self._shown is not None and not same_bits(self.mirror, self._shown):
            self._written, self._shown = True, None
        return self._written

    def _make_mirror(self) -> None:
        if self.mirror is None:
            super()._make_mirror()
            self._show()

    def _show(self) -> None:
        self._shown = None if self._written or self.mirror is None else self.mirror.copy()


class Alias(Tensor):
    """A top that Python sees as the memory of the bottom, `base`, for as long as the two have equally many values.

    The passes store it apart.
    """

    def __init__(self, base: Tensor) -> None:
        super().__init__(base.backend, ())
        self.base = base

    def export(self) -> NDArray[Any]:
        return self.base.export().reshape(self.shape) if self._linked() else super().export()

    def export_result(self) -> NDArray[Any]:
        return self.base.export_result().reshape(self.shape) if self._linked() else super().export_result()

    def spare_result(self) -> None:
        self.base.spare_result()
        super().spare_result()

    def read(self) -> NDArray[Any]:
        return self.base.read().reshape(self.shape) if self._linked() else super().read()

    def enter(self, array: Array) -> None:
        self.reshape(array.shape)
        if self._linked():
            self.backend.write(array, self.read())
            self.array, self.given = array, True
        else:
            super().enter(array)

    def is_held(self) -> bool:
        return self.base.is_held() if self._linked() else super().is_held()

    def is_mirrored(self) -> bool:
        return self.base.is_mirrored() if self._linked() else super().is_mirrored()

    def _linked(self) -> bool:
        return math.prod(self.shape) == math.prod(self.base.shape)
