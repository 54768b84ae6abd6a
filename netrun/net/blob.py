"""A named array of a net, with its gradient."""

import math
import operator
from typing import Any

from numpy.typing import NDArray

from netrun.errors import NetrunError, require, shape_text
from netrun.net.tensor import Tensor
from netrun.plan.graph import Shape


class Blob:
    """`data` and `diff` are C-ordered NumPy arrays. They can be written to, and held across passes."""

    def __init__(self, name: str, values: Tensor, gradient: Tensor, fixed_shape: Shape | None = None) -> None:
        self.name, self.values, self.gradient = name, values, gradient
        self.kept = True
        self._fixed_shape = fixed_shape  # a parameter's; sharers may see its values under different shapes

    def __repr__(self) -> str:
        return f"<Blob {self.name!r} of {shape_text(self.shape)}>"

    @property
    def data(self) -> NDArray[Any]:
        return self._export(self.values)

    @data.setter
    def data(self, values: Any) -> None:
        self.data[...] = values

    @property
    def diff(self) -> NDArray[Any]:
        return self._export(self.gradient)

    @diff.setter
    def diff(self, values: Any) -> None:
        self.diff[...] = values

    @property
    def shape(self) -> Shape:
        return self.values.shape if self._fixed_shape is None else self._fixed_shape

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    num = property(lambda self: self._side(0))
    channels = property(lambda self: self._side(1))
    height = property(lambda self: self._side(2))
    width = property(lambda self: self._side(3))

    def fix_shape(self) -> None:
        self._fixed_shape = self.shape

    def reshape(self, *sides: int) -> None:
        """Give an input another shape. The next pass, or `net.reshape()`, carries it through the net."""
        shape = tuple(map(operator.index, sides))
        require(min(shape, default=0) >= 0, f"blob {self.name!r} cannot have the shape {shape_text(shape)}")
        if shape != self.shape:
            require(self._fixed_shape is None, f"{self.name} is a parameter, so its shape is fixed")
            self.values.reshape(shape)
            self.gradient.reshape(shape)

    def _side(self, axis: int) -> int:
        require(len(self.shape) <= 4, f"blob {self.name!r} has more than four axes; use its shape")
        return (*self.shape, 1, 1, 1, 1)[axis]

    def _export(self, tensor: Tensor) -> NDArray[Any]:
        if not self.kept:
            raise NetrunError(f"blob {self.name!r} is not stored; add its name to `keep` to read it")
        return tensor.export() if self._fixed_shape is None else tensor.export().reshape(self._fixed_shape)
