"""Ops that give the planes of an image another size."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.scores import Labelled


def neighbours(inputs: int, outputs: int) -> tuple[Array, Array, Array]:
    """For each output along an axis whose ends are aligned: the inputs before and after it, and the second's share."""
    before, rest = np.divmod(np.arange(outputs) * (inputs - 1), max(outputs - 1, 1))
    return before, np.minimum(before + 1, inputs - 1), rest / max(outputs - 1, 1)


@dataclass(frozen=True)
class Bilinear(Op):
    """Interpolates the last two axes from the sides `inputs` to `outputs`, with the corner values on each other."""

    inputs: Shape
    outputs: Shape

    def matrices(self, xp: Any, dtype: Any) -> list[Array]:
        """Outputs x inputs, for the rows and for the columns."""
        found = []
        for inputs, outputs in zip(self.inputs, self.outputs, strict=True):
            (before, after, share), matrix = neighbours(inputs, outputs), np.zeros((outputs, inputs))
            matrix[range(outputs), after] = share
            matrix[range(outputs), before] = 1 - share
            found.append(xp.asarray(matrix, dtype))
        return found

    def compute(self, xp: Any, x: Array) -> Array:
        rows, columns = self.matrices(xp, x.dtype)
        return rows @ xp.ascontiguousarray(x) @ columns.T

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], BilinearGradient(self.inputs, self.outputs), dy)


class BilinearGradient(Bilinear):
    def compute(self, xp: Any, dy: Array) -> Array:
        rows, columns = self.matrices(xp, dy.dtype)
        return rows.T @ (xp.ascontiguousarray(dy) @ columns)


class Unpool(Labelled):
    """Writes each plane of x into a row of `blank`, at `places`. Of values with one place, the last stays."""

    nouns = "position", "positions in a plane of the top"

    def targets(self, xp: Any, blank: Array, places: Array) -> tuple[Array, Array, Array]:
        """Each value's place in the whole output, whether it has one, and the fault."""
        found, valid, fault = self.classes(xp, places, blank.shape[1])
        return (found.reshape(len(blank), -1) + xp.arange(len(blank))[:, None] * blank.shape[1]).ravel(), valid, fault

    def compute(self, xp: Any, blank: Array, x: Array, places: Array) -> tuple[Array, Array]:
        targets, valid, fault = self.targets(xp, blank, places)
        last = xp.full(blank.size, -1, "int32")
        xp.maximum.at(last, targets, xp.where(valid, xp.arange(x.size, dtype="int32"), -1).astype("int32"))
        return xp.where(last < 0, blank.ravel(), x.ravel()[last]), fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        blank, x, places = node.inputs
        tape.send(x, UnpoolGradient(blank.shape), dy, places)


@dataclass(frozen=True)
class UnpoolGradient(Op):
    """As in SegNet, a value that a later one overwrote gets its place's gradient too."""

    planes: Shape

    def compute(self, xp: Any, dy: Array, places: Array) -> Array:
        targets, valid, _ = Unpool(1, None).targets(xp, dy.reshape(self.planes), places)
        return xp.where(valid, dy.ravel()[targets], 0)
