"""Functions of one variable, applied to every value. Each gives its value and its slope."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value


class UnaryFunction(Op):
    def slope(self, xp: Any, x: Array) -> Array:
        raise NotImplementedError

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], FunctionGradient(self), dy, node.inputs[0])


@dataclass(frozen=True)
class FunctionGradient(Op):
    function: UnaryFunction

    def compute(self, xp: Any, dy: Array, x: Array) -> Array:
        return dy * self.function.slope(xp, x)


class Abs(UnaryFunction):
    def compute(self, xp: Any, x: Array) -> Array:
        return abs(x)

    def slope(self, xp: Any, x: Array) -> Array:
        return xp.sign(x)


class Softplus(UnaryFunction):
    """y = log(1 + exp(x))"""

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))

    def slope(self, xp: Any, x: Array) -> Array:
        return 1 / (1 + xp.exp(-x))


@dataclass(frozen=True)
class ELU(UnaryFunction):
    alpha: float

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.where(x > 0, x, self.alpha * xp.expm1(x))

    def slope(self, xp: Any, x: Array) -> Array:
        return xp.where(x > 0, 1, self.alpha * xp.exp(x))


@dataclass(frozen=True)
class Swish(UnaryFunction):
    beta: float

    def compute(self, xp: Any, x: Array) -> Array:
        return x / (1 + xp.exp(-self.beta * x))

    def slope(self, xp: Any, x: Array) -> Array:
        gate = 1 / (1 + xp.exp(-self.beta * x))
        return gate * (1 + self.beta * x * (1 - gate))


@dataclass(frozen=True)
class Clip(UnaryFunction):
    """The gradient passes at the limits themselves."""

    low: float
    high: float

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.clip(x, self.low, self.high)

    def slope(self, xp: Any, x: Array) -> Array:
        return (x >= self.low) & (x <= self.high)


@dataclass(frozen=True)
class Threshold(Op):
    threshold: float

    def compute(self, xp: Any, x: Array) -> Array:
        return x > self.threshold


@dataclass(frozen=True)
class Exp(UnaryFunction):
    scale: float
    shift: float

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.exp(self.scale * x + self.shift)

    def slope(self, xp: Any, x: Array) -> Array:
        return self.scale * self.compute(xp, x)


@dataclass(frozen=True)
class Log(UnaryFunction):
    scale: float
    shift: float
    factor: float

    def compute(self, xp: Any, x: Array) -> Array:
        return self.factor * xp.log(self.scale * x + self.shift)

    def slope(self, xp: Any, x: Array) -> Array:
        return self.factor * self.scale / (self.scale * x + self.shift)


@dataclass(frozen=True)
class Power(UnaryFunction):
    scale: float
    shift: float
    power: float

    def compute(self, xp: Any, x: Array) -> Array:
        return (self.scale * x + self.shift) ** self.power

    def slope(self, xp: Any, x: Array) -> Array:
        gain = self.power * self.scale
        return gain * (self.scale * x + self.shift) ** (self.power - 1) if gain else 0


@dataclass(frozen=True)
class InverseDeviation(UnaryFunction):
    """y = 1 / (sqrt(x) + eps), from a variance. As in Caffe, the slope takes eps as part of the root."""

    eps: float

    def compute(self, xp: Any, x: Array) -> Array:
        return 1 / (xp.sqrt(x) + self.eps)

    def slope(self, xp: Any, x: Array) -> Array:
        return self.compute(xp, x) ** 3 / -2
