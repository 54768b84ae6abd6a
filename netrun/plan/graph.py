"""Single-assignment values, the ops that compute them, and the nodes that tie the two together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

Array = Any  # a NumPy or CuPy array, indexed in Caffe's order of axes however it is stored
Shape = tuple[int, ...]
Order = tuple[int, ...]  # the axes of a value, from the slowest-moving in memory to the fastest

REAL = "real"  # stands for the backend's floating-point type; other types have their NumPy names


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    dtype: str = REAL

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self) -> Value:
        return Value(self.shape, self.dtype)


@dataclass(frozen=True)
class Op:
    """A kind of computation; a subclass's fields are its attributes."""

    changes_inputs: ClassVar[bool] = False  # works on its inputs in place, and must run exactly once a pass
    differentiable_outputs: ClassVar[int] = 1

    def compute(self, xp: Any, /, *inputs: Array) -> Any:
        """The definition of the op, in code that NumPy and CuPy (`xp`) both run.

        Returns the output, or a tuple of them. Results are reshaped to the outputs' shapes.
        """
        raise NotImplementedError

    def output_shape(self, *inputs: Any) -> Shape:
        """The shape of the first output for these values. By default it is the first input's."""
        shape: Shape = inputs[0].shape
        return shape

    def further_outputs(self, first: Value) -> tuple[Value, ...]:
        """New values for the outputs after the first, where the op decides them. A layer may then leave them out."""
        return ()

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        """Given the gradient of the first output, send each input its own. By default nothing flows back."""


class Tape(Protocol):
    """Where an op writes its backward pass. What no wanted gradient depends on is dropped."""

    def emit(self, op: Op, inputs: Sequence[Value | None], *outputs: Value) -> None:
        """Add a node."""

    def send(self, target: Value | None, op: Op, *inputs: Value | None) -> None:
        """Add the op's result to the gradient of `target`."""

    def pass_on(self, target: Value | None, gradient: Value) -> None:
        """Add an existing value to the gradient of `target`."""

    def pass_part(self, target: Value, axis: int, start: int, gradient: Value) -> None:
        """Like `pass_on`, for a stretch of one axis."""

    def gradient(self, value: Value) -> Value:
        """Of a further output; zeros if nothing has reached it."""


class Step(NamedTuple):
    """An elementwise op in an epilogue. Its inputs are the result so far, and then `operands`, of the same shape."""

    op: Op
    operands: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Any, ...]  # values; None for an optional input that is absent
    outputs: tuple[Any, ...]  # values; after the first, None for one that nothing reads
    layer: int = 0
    epilogue: tuple[Step, ...] = ()  # what happens to the first output on its way to memory

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def reads(self) -> Iterator[Value]:
        if not self.epilogue:
            return filter(None, self.inputs)
        return filter(None, (*self.inputs, *(value for step in self.epilogue for value in step.operands)))

    def writes(self) -> Iterator[Value]:
        return filter(None, self.outputs)


def written_by(nodes: Iterable[Node]) -> set[Value]:
    return {value for node in nodes for value in node.writes()}


def read_by(nodes: Iterable[Node]) -> set[Value]:
    return {value for node in nodes for value in node.reads()}


def read_counts(nodes: Iterable[Node]) -> Counter[Value]:
    return Counter(value for node in nodes for value in node.reads())
