"""Ops that give the planes of an image another size."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from netrun.plan.graph import Array, Node, Op, Shape, Tape, Value
from netrun.plan.ops.objectives.scores import Labelled


@dataclass(frozen=True)
class Interpolate(Op):
    """Takes `axis` from `inputs` to `outputs` values linearly, with the ends aligned. Its gradient is `transposed`."""

    axis: int
    inputs: int
    outputs: int
    transposed: bool = False

    def taps(self) -> tuple[Array, Array]:
        """A row for each result: the places that it sums, and their weights."""
        gaps = max(self.outputs - 1, 1)
        before, rest = np.divmod(np.arange(self.outputs) * (self.inputs - 1), gaps)
        places, weights = np.stack([before, before + (rest > 0)], 1), np.stack([gaps - rest, rest], 1) / gaps
        if not self.transposed:
            return places, weights
        ranked = np.argsort(places, None, kind="stable")
        rows = places.ravel()[ranked]
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        sources, shares = np.zeros((self.inputs, slots.max() + 1), int), np.zeros((self.inputs, slots.max() + 1))
        sources[rows, slots], shares[rows, slots] = ranked // 2, weights.ravel()[ranked]
        return sources, shares

    def compute(self, xp: Any, x: Array) -> Array:
        places, weights = self.taps()
        weights = xp.asarray(weights.T, x.dtype).reshape(-1, len(places), *[1] * (x.ndim - 1 - self.axis))
        return sum(x.take(tap, self.axis) * weight for tap, weight in zip(xp.asarray(places.T), weights, strict=True))

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        tape.send(node.inputs[0], replace(self, transposed=not self.transposed), dy)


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
