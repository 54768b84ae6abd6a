"""Ops of the classifiers that compare directions, and make the right class win by a margin."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.objectives.scores import Labelled


@dataclass(frozen=True)
class UnitRows(Op):
    """Each row over the root of eps plus its sum of squares. The gradient passes as it is, as if that were stored."""

    eps: float

    def compute(self, xp: Any, x: Array) -> Array:
        return x / xp.sqrt((x * x).sum(1, keepdims=True) + self.eps)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.pass_on(node.inputs[0], dy)


class StoredUnitRows(UnitRows):
    """As UnitRows, but the input, a layer's weights, is left with the result too."""

    changes_inputs = True

    def compute(self, xp: Any, x: Array) -> Array:
        x[...] = super().compute(xp, x)
        return x


class OneHot(Labelled):
    """Zeros in the shape of the scores, with a one at each label."""

    def further_outputs(self, first: Value) -> tuple[Value, ...]:
        return (Value((2,)),)

    def compute(self, xp: Any, scores: Array, labels: Array) -> tuple[Array, Array]:
        scores, classes, counted, fault = self.unpack(xp, scores, labels)
        return (classes == xp.arange(scores.shape[1])[:, None]) & counted, fault


@dataclass(frozen=True)
class AngularMargin(Op):
    """|x| * psi for each row of x, where psi falls like cos(m * angle) with the row's angle to a unit vector.

    Only x gets a gradient. As in SphereFace, its factors for the unit vector and for x are scaled to a length of 1.
    """

    m: int

    def output_shape(self, *inputs: Value) -> Shape:
        return inputs[0].shape[:1]

    def psi(self, cosine: Any, exceeds: Callable[[Any, float], Any]) -> tuple[Any, Any]:
        """(-1)**k * cos(m * angle) - 2 * k, where m * angle has passed k half turns, and its slope in the cosine."""
        (before, value), (earlier, slope) = (1, cosine), (0, 1)
        for _ in range(1, self.m):  # Chebyshev's recurrence
            earlier, slope = slope, 2 * value + 2 * cosine * slope - earlier
            before, value = value, 2 * cosine * value - before
        passed = [1 - exceeds(cosine, math.cos(k * math.pi / self.m)) for k in range(1, self.m)]
        sign = math.prod(1 - 2 * each for each in passed)
        return sign * value - 2 * sum(passed), sign * slope

    def parts(self, xp: Any, x: Array, units: Array) -> tuple[Array, Array, Array, Array]:
        """The rows' lengths, cosines, psi and its slope, as columns."""
        length = xp.sqrt((x * x).sum(1, keepdims=True) + 1e-20)
        cosine = (x * units).sum(1, keepdims=True) / length
        return length, cosine, *self.psi(cosine, xp.greater)

    def compute(self, xp: Any, x: Array, units: Array) -> Array:
        length, _, psi, _ = self.parts(xp, x, units)
        return length * psi

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], AngularMarginGradient(self), dy, *node.inputs)


@dataclass(frozen=True)
class AngularMarginGradient(Op):
    margin: AngularMargin

    def compute(self, xp: Any, dy: Array, x: Array, units: Array) -> Array:
        length, cosine, psi, of_unit = self.margin.parts(xp, x, units)
        of_x = (psi - cosine * of_unit) / length
        return dy[:, None] * (of_unit * units + of_x * x) / xp.hypot(of_unit, of_x)
