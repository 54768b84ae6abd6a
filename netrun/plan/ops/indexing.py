"""Ops that pick, repeat or rank values."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.linear import around
from netrun.plan.ops.movement import with_size
from netrun.plan.ops.objectives.scores import Labelled
from netrun.plan.ops.scatter import add_to_rows
from netrun.plan.ops.spatial.windows import Windows


class Gather(Labelled):
    """y[i] = table[indices[i]]"""

    nouns = "index", "rows"

    def output_shape(self, *inputs: Value) -> Shape:
        return inputs[1].shape + inputs[0].shape[1:]

    def further_outputs(self, first: Value) -> tuple[Value, ...]:
        return (Value((2,)),)

    def compute(self, xp: Any, table: Array, indices: Array) -> tuple[Array, Array]:
        rows, _, fault = self.classes(xp, indices, len(table))
        return table[rows], fault

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        table, indices = node.inputs
        tape.send(table, GatherGradient(table.shape[0]), dy, indices)


@dataclass(frozen=True)
class GatherGradient(Op):
    rows: int

    def compute(self, xp: Any, dy: Array, indices: Array) -> Array:
        rows, valid, _ = Labelled(0, None).classes(xp, indices, self.rows)
        dy = dy.reshape(len(rows), -1)
        result = xp.zeros((self.rows, dy.shape[1]), dy.dtype)
        add_to_rows(xp, result, rows, dy * valid[:, None])
        return result


@dataclass(frozen=True)
class Tile(Op):
    """y[i, j, k] = x[i, k], with y's values, in C order, taken as shaped by `sizes`."""

    sizes: tuple[int, int, int]

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.broadcast_to(x.reshape(self.sizes[0], 1, -1), self.sizes)

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], TileGradient(self.sizes), dy)


class TileGradient(Tile):
    def compute(self, xp: Any, dy: Array) -> Array:
        return dy.reshape(self.sizes).sum(1)


@dataclass(frozen=True)
class TopK(Op):
    """The places and the values of the k largest along `axis`. Among equals the later one is first."""

    axis: int
    k: int

    def output_shape(self, *inputs: Value) -> Shape:
        return with_size(inputs[0].shape, self.axis, self.k)

    def compute(self, xp: Any, x: Array) -> tuple[Array, Array]:
        x = x.reshape(around(x.shape, self.axis, self.axis + 1))
        backwards = x[:, ::-1].swapaxes(1, 2).copy()
        places = []
        few = self.k < max(8, 3 * (x.shape[1] // 16).bit_length())  # so few passes are quicker than a sort
        for _ in range(self.k if few else 0):
            places.append(backwards.argmax(2)[..., None])
            xp.put_along_axis(backwards, places[-1], -xp.inf, 2)
        if self.k == 1 or (places and not xp.isneginf(x).any()):
            ranked = x.shape[1] - 1 - xp.concatenate(places, 2).swapaxes(1, 2)
        else:
            ranked = xp.argsort(x, 1, kind="stable")[:, : -self.k - 1 : -1]
        return ranked, xp.take_along_axis(x, ranked, 1)


@dataclass(frozen=True)
class Unfold(Op):
    """Each channel becomes one channel for each tap of the windows."""

    windows: Windows

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.stack(list(self.windows.gather(xp, x)), x.ndim - len(self.windows.kernel))

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], UnfoldGradient(self.windows), dy)


class UnfoldGradient(Unfold):
    def compute(self, xp: Any, dy: Array) -> Array:
        taps = dy.reshape(-1, self.windows.taps, *self.windows.outputs)
        return self.windows.scatter(xp, lambda tap: taps[:, tap])
