"""Ops that move values without changing them."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Order, Shape, Tape, Value


class Copy(Op):
    """The same values, in the output's shape."""

    def compute(self, xp: Any, x: Array) -> Array:
        return x

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.pass_on(node.inputs[0], dy)


@dataclass(frozen=True)
class Reorder(Op):
    """The layout pass's copy, from one storage order or precision to another."""

    source: Order
    target: Order

    def compute(self, xp: Any, x: Array) -> Array:
        return x


class StopGradient(Op):
    """A copy that no gradient flows back through."""

    def compute(self, xp: Any, x: Array) -> Array:
        return x


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """The shape with another size along one axis."""
    return *shape[:axis], size, *shape[axis + 1 :]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def output_shape(self, *parts: Value) -> Shape:
        return with_size(parts[0].shape, self.axis, sum(part.shape[self.axis] for part in parts))

    def compute(self, xp: Any, *parts: Array) -> Array:
        return xp.concatenate(parts, self.axis)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        start = 0
        for part in node.inputs:
            stop = start + part.shape[self.axis]
            tape.send(part, Slice(self.axis, start, stop), dy)
            start = stop


@dataclass(frozen=True)
class Slice(Op):
    axis: int
    start: int
    stop: int

    def output_shape(self, *inputs: Value) -> Shape:
        return with_size(inputs[0].shape, self.axis, self.stop - self.start)

    def compute(self, xp: Any, x: Array) -> Array:
        return x[(slice(None),) * self.axis + (slice(self.start, self.stop),)]

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.pass_part(node.inputs[0], self.axis, self.start, dy)
