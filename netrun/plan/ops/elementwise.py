"""Ops in which each output value depends only on the input values at the same place."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

from netrun import randomness
from netrun.plan.graph import Array, Node, Op, Tape, Value


@dataclass(frozen=True)
class Fill(Op):
    value: float
    size: int

    def compute(self, xp: Any) -> Array:
        return xp.full(self.size, self.value)


@dataclass(frozen=True)
class ReLU(Op):
    """y = x where x > 0, else slope * x"""

    slope: float

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.maximum(x, 0) + self.slope * xp.minimum(x, 0) if self.slope else xp.maximum(x, 0)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        # Where the output shows the input's sign, the input need not be kept.
        sign = node.output if self.slope >= 0 else node.inputs[0]
        tape.send(node.inputs[0], ReLUGradient(self.slope), dy, sign)


@dataclass(frozen=True)
class ReLUGradient(Op):
    slope: float

    def compute(self, xp: Any, dy: Array, sign: Array) -> Array:
        return xp.where(sign > 0, dy, self.slope * dy if self.slope else 0)


class Sigmoid(Op):
    """y = 1 / (1 + exp(-x))"""

    def compute(self, xp: Any, x: Array) -> Array:
        return 1 / (1 + xp.exp(-x))

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], SigmoidGradient(), dy, node.output)


class SigmoidGradient(Op):
    def compute(self, xp: Any, dy: Array, y: Array) -> Array:
        return dy * y * (1 - y)


class TanH(Op):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.tanh(x)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], TanHGradient(), dy, node.output)


class TanHGradient(Op):
    def compute(self, xp: Any, dy: Array, y: Array) -> Array:
        return dy * (1 - y * y)


@dataclass(frozen=True)
class Sum(Op):
    """The sum of the inputs, each times its coefficient."""

    coefficients: tuple[float, ...]

    def compute(self, xp: Any, *terms: Array) -> Array:
        return sum(coefficient * term for coefficient, term in zip(self.coefficients, terms, strict=True))

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        for coefficient, term in zip(self.coefficients, node.inputs, strict=True):
            if coefficient == 1:
                tape.pass_on(term, dy)
            else:
                tape.send(term, Sum((coefficient,)), dy)


class Product(Op):
    def compute(self, xp: Any, *factors: Array) -> Array:
        return functools.reduce(operator.mul, factors)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        for index, factor in enumerate(node.inputs):
            tape.send(factor, Product(), dy, *node.inputs[:index], *node.inputs[index + 1 :])


class Maximum(Op):
    """The larger of two inputs. In a tie the gradient goes to the first."""

    def compute(self, xp: Any, first: Array, second: Array) -> Array:
        return xp.maximum(first, second)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        for index, candidate in enumerate(node.inputs):
            tape.send(candidate, MaximumGradient(of_first=index == 0), dy, *node.inputs)


@dataclass(frozen=True)
class MaximumGradient(Op):
    of_first: bool

    def compute(self, xp: Any, dy: Array, first: Array, second: Array) -> Array:
        return xp.where((first >= second) == self.of_first, dy, 0)


@dataclass(frozen=True)
class Dropout(Op):
    """Zeroes a share `ratio` of the values and scales up the rest.

    `keys` has one uint32 per sample. A value's draw is numbered by its place in the sample, in C order.
    """

    ratio: float

    @property
    def threshold(self) -> int:
        return int(self.ratio * 2**32)

    def compute(self, xp: Any, x: Array, keys: Array) -> Array:
        places = xp.arange(x.size // max(len(keys), 1), dtype="uint32")
        kept = randomness.draw(keys[:, None], places) >= self.threshold
        return xp.where(kept.reshape(x.shape), x * (1 / (1 - self.ratio)), 0)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, keys = node.inputs
        tape.send(x, self, dy, keys)
