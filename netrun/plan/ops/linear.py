"""Products, broadcasts and sums with their sizes spelt out for the kernels. Layers use those of by_axes.py."""

import math
from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.elementwise import Sum


@dataclass(frozen=True)
class MatrixProduct(Op):
    """y = a @ b + bias, with the inputs' values, in C order, taken as rows x depth and depth x columns.

    An input marked as transposed holds its matrix the other way round.
    """

    rows: int
    depth: int
    columns: int
    transposed_a: bool = False
    transposed_b: bool = False

    def compute(self, xp: Any, a: Array, b: Array, bias: Array | None) -> Array:
        a = a.reshape(self.depth, self.rows).T if self.transposed_a else a.reshape(self.rows, self.depth)
        b = b.reshape(self.columns, self.depth).T if self.transposed_b else b.reshape(self.depth, self.columns)
        return a @ b if bias is None else a @ b + bias.ravel()

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        assert not self.transposed_a, "only gradients transpose their first input"
        a, b, bias = node.inputs
        rows, depth, columns = self.rows, self.depth, self.columns
        tape.send(bias, ProductSum((rows, columns, 1)), dy, None)
        if self.transposed_b:
            tape.send(b, MatrixProduct(columns, rows, depth, transposed_a=True), dy, a, None)
        else:
            tape.send(b, MatrixProduct(depth, rows, columns, transposed_a=True), a, dy, None)
        tape.send(a, MatrixProduct(rows, columns, depth, transposed_b=not self.transposed_b), dy, b, None)


def around(shape: Shape, start: int, stop: int) -> tuple[int, int, int]:
    """The sizes of the axes before `start`, of those up to `stop`, and of the rest."""
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


@dataclass(frozen=True)
class BroadcastScale(Op):
    """y[i, j, k] = x[i, j, k] * scale[j] + bias[j], with the values, in C order, taken as shaped by `sizes`.

    An absent x or scale counts as 1, and an absent bias as 0.
    """

    sizes: tuple[int, int, int]

    def compute(self, xp: Any, x: Array | None, scale: Array | None, bias: Array | None) -> Array:
        y = 1 if x is None else x.reshape(self.sizes)
        y = y if scale is None else y * scale.reshape(-1, 1)
        return xp.broadcast_to(y if bias is None else y + bias.reshape(-1, 1), self.sizes)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, scale, bias = node.inputs
        tape.send(bias, ProductSum(self.sizes), dy, None)
        tape.send(scale, ProductSum(self.sizes), dy, x)
        if scale:
            tape.send(x, self, dy, scale, None)
        else:
            tape.pass_on(x, dy)


@dataclass(frozen=True)
class ProductSum(Op):
    """y[j] = sum over i and k of x[i, j, k] * factor[i, j, k], shaped as for BroadcastScale. No factor means 1."""

    sizes: tuple[int, int, int]

    def compute(self, xp: Any, x: Array, factor: Array | None) -> Array:
        return (x if factor is None else x * factor).reshape(self.sizes).sum((0, 2), "float64")

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        x, factor = node.inputs
        if x is factor:
            twice = dy.like()
            tape.emit(Sum((2.0,)), [dy], twice)
            tape.send(x, BroadcastScale(self.sizes), x, twice, None)
            return
        tape.send(x, BroadcastScale(self.sizes), factor, dy, None)
        tape.send(factor, BroadcastScale(self.sizes), x, dy, None)
