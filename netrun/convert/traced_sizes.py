"""Sizes that remember how they were computed, so that an exported net can compute them from its own inputs' sizes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

Operation = Callable[[Any, Any], Any]


def _recording(operation: Operation, neutral: int | None, swapped: bool = False) -> Operation:
    def method(self: "TracedSize", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        if other == neutral and not isinstance(other, TracedSize):
            return self
        operands = (other, self) if swapped else (self, other)
        result = operation(*map(int, operands))
        if operation is operator.floordiv and min(operands) < 0:  # ONNX would round it the other way
            return result
        traced = TracedSize(result)
        traced.origin = operation, operands[0], operands[1]
        return traced

    return method


class TracedSize(int):
    """An integer whose sums, differences, products and whole quotients keep their operands. Other results do not."""

    origin: tuple[Operation, int, int] | None = None

    __add__, __radd__ = _recording(operator.add, 0), _recording(operator.add, 0, swapped=True)
    __sub__, __rsub__ = _recording(operator.sub, 0), _recording(operator.sub, None, swapped=True)
    __mul__, __rmul__ = _recording(operator.mul, 1), _recording(operator.mul, 1, swapped=True)
    __floordiv__, __rfloordiv__ = _recording(operator.floordiv, 1), _recording(operator.floordiv, None, swapped=True)


def recomputed(size: int, places: Mapping[int, Any], size_at: Callable[[Any], Any]) -> Any:
    """The same arithmetic on other sizes: those whose `id` is in `places` are replaced with `size_at(place)`."""
    if isinstance(size, TracedSize):
        if id(size) in places:
            return size_at(places[id(size)])
        if size.origin:
            operation, *operands = size.origin
            return operation(*(recomputed(operand, places, size_at) for operand in operands))
    return int(size)
