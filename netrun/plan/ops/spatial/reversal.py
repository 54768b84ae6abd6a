"""The op that turns an image or a sequence round."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value


@dataclass(frozen=True)
class Reverse(Op):
    """The values in the opposite order along `axis`."""

    axis: int

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.flip(x, self.axis)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], self, dy)
