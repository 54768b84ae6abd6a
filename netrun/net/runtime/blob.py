"""A named array of a net, with its gradient."""

import math
import operator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from netrun.errors import NetrunError, require, shape_text
from netrun.net.runtime.sides import Sides
from netrun.net.runtime.synced_array import Loose, Tensor, note_disturbance
from netrun.plan.graph import Shape


class Keeper(Protocol):
    """What has a blob's values made again, if the passes do not store them; see hidden/blobs.py."""

    def want(self, name: str, surely: bool) -> None: ...

    def reveal(self, name: str, diff: bool) -> None: ...


class Blob:
    """An array of a net, with its gradient.

    `data` and `diff` are C-ordered NumPy arrays. They can be written to, and held across passes.
    """

    def __init__(self, name: str, values: Tensor, gradient: Tensor, shape: Shape | None = None) -> None:
        self.name, self.values, self.gradient = name, values, gradient
        self.kept = True
        self.keeper: Keeper | None = None
        self._shape = shape  # a parameter's, whose values may be stored, and seen by others, under another one

    def __copy__(self) -> "Blob":
        twin = object.__new__(Blob)
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self.keeper:
            for diff in True, False:
                self.keeper.reveal(self.name, diff)
        return vars(self) | {"keeper": None}

    def __repr__(self) -> str:
        return f"<Blob {self.name!r} of {shape_text(self.shape)}>"

    @property
    def data(self) -> NDArray[Any]:
        return self._shaped(self.tensor(diff=False).export())

    @data.setter
    def data(self, values: Any) -> None:
        self.data[...] = values

    @property
    def diff(self) -> NDArray[Any]:
        return self._shaped(self.tensor(diff=True).export())

    @diff.setter
    def diff(self, values: Any) -> None:
        self.diff[...] = values

    @property
    def shape(self) -> Shape:
        return Sides(self.values.shape if self._shape is None else self._shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    num = property(lambda self: self._side(0))
    channels = property(lambda self: self._side(1))
    height = property(lambda self: self._side(2))
    width = property(lambda self: self._side(3))

    def reshape(self, *sides: int) -> None:
        """Give the blob another shape. The next pass, or `net.reshape()`, carries an input's through the net.

        As in Caffe, the values stay, in C order, unless there are to be more of them than ever before.
        """
        shape = tuple(map(operator.index, sides))
        if shape == self.shape:
            return
        require(min(shape, default=0) >= 0, f"blob {self.name!r} cannot have the shape {shape_text(shape)}")
        if self.keeper:
            for diff in True, False:
                self.tensor(diff)
        if self.values.permanent:
            if math.prod(shape) == self.count:
                self._shape = shape
                return
            self.loosen()
        self._shape = None
        self.values.reshape(shape, as_caffe=True)
        self.gradient.reshape(shape, as_caffe=True)

    def tensor(self, diff: bool) -> Tensor:
        """The values or the gradient, for Python to see."""
        if not self.kept:
            raise NetrunError(f"blob {self.name!r} is not stored; add its name to `keep` to read it")
        if self.keeper:
            self.keeper.want(self.name, surely=diff)
            self.keeper.reveal(self.name, diff)
        if diff and not self.gradient.permanent:
            self.gradient.reshape(self.values.shape)  # a forward pass reshapes the values alone
        return self.gradient if diff else self.values

    def read(self, diff: bool = False) -> NDArray[Any]:
        """The values or the gradient, to look at now."""
        return self._shaped(self.tensor(diff).read())

    def attach(self, values: Tensor, gradient: Tensor) -> None:
        """Become a name for these, under the present shape if they are a parameter's."""
        if self.values.permanent or values.permanent:
            note_disturbance()
        self.values, self.gradient, self._shape = values, gradient, tuple(self.shape) if values.permanent else None

    def loosen(self) -> None:
        """Keep the values, but no longer in a net's storage."""
        real = self.values.backend.real
        self.attach(*(Loose(real, tuple(self.shape), values=self.read(diff)) for diff in (False, True)))

    def is_loose(self) -> bool:
        """Whether it belongs to no net."""
        return isinstance(self.values, Loose) and not self.values.permanent

    def _side(self, axis: int) -> int:
        require(len(self.shape) <= 4, f"blob {self.name!r} has more than four axes; use its shape")
        return (*self.shape, 1, 1, 1, 1)[axis]

    def _shaped(self, array: NDArray[Any]) -> NDArray[Any]:
        return array if self._shape is None else array.reshape(self._shape)


def loose_blob(name: str, real: np.dtype[Any]) -> Blob:
    """A new blob that belongs to no net."""
    return Blob(name, Loose(real, ()), Loose(real, ()))
