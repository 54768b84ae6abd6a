"""Changing the order of a value's axes."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Order, Shape, Tape, Value


@dataclass(frozen=True)
class Transpose(Op):
    """Axis i of the output is axis order[i] of the input. Stored in matching orders, the two are the same bytes."""

    order: Order

    @property
    def inverse(self) -> Order:
        return tuple(map(self.order.index, range(len(self.order))))

    def output_shape(self, *inputs: Value) -> Shape:
        return tuple(inputs[0].shape[axis] for axis in self.order)

    def compute(self, xp: Any, x: Array) -> Array:
        return x.transpose(self.order)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], Transpose(self.inverse), dy)
