"""Ops that move values without changing them."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Order, Tape, Value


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


@dataclass(frozen=True)
class Concat(Op):
    axis: int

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

    def compute(self, xp: Any, x: Array) -> Array:
        return x[(slice(None),) * self.axis + (slice(self.start, self.stop),)]

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.pass_part(node.inputs[0], self.axis, self.start, dy)
