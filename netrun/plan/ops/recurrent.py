"""One step of an LSTM. Cells are streams x units; gates are streams x (i, f, o, g), before their activations."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.functions import Clip


def _gates(xp: Any, gates: Array) -> tuple[Array, Array, Array, Array]:
    i, f, o, g = gates.reshape(len(gates), 4, -1).swapaxes(0, 1)
    return 1 / (1 + xp.exp(-i)), 1 / (1 + xp.exp(-f)), 1 / (1 + xp.exp(-o)), xp.tanh(g)


class LSTMStep(Op):
    """c = cont * f * previous + i * g; h = o * tanh(c). The outputs are h and c, and both take gradients."""

    differentiable_outputs = 2

    def compute(self, xp: Any, previous: Array, gates: Array, cont: Array) -> tuple[Array, Array]:
        i, f, o, g = _gates(xp, gates)
        c = cont[:, None] * f * previous + i * g
        return o * xp.tanh(c), c

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        previous, gates, _ = node.inputs
        to_gates, to_previous = gates.like(), previous.like()
        tape.emit(LSTMStepGradient(), (*node.inputs, dy, tape.gradient(node.outputs[1])), to_gates, to_previous)
        tape.pass_on(gates, to_gates)
        tape.pass_on(previous, to_previous)


class LSTMStepGradient(Op):
    def compute(self, xp: Any, previous: Array, gates: Array, cont: Array, dh: Array, dc: Array) -> tuple[Array, Array]:
        i, f, o, g = _gates(xp, gates)
        kept = cont[:, None] * f
        squashed = xp.tanh(kept * previous + i * g)
        dc = dc + dh * o * (1 - squashed * squashed)
        parts = dc * g * i * (1 - i), dc * previous * kept * (1 - f), dh * squashed * o * (1 - o), dc * i * (1 - g * g)
        return xp.concatenate(parts, 1), dc * kept


@dataclass(frozen=True)
class LimitGradient(Op):
    """A copy whose gradient is cut off at -limit and limit."""

    limit: float

    def compute(self, xp: Any, x: Array) -> Array:
        return x

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], Clip(-self.limit, self.limit), dy)
