"""Finds the axes of a net's inputs that can take other sizes, by trying them."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netrun.convert.model import LayerStep, Model, Shapes
from netrun.convert.traced_sizes import TracedSize
from netrun.errors import DefinitionError
from netrun.layer_types.recurrent import Recurrent
from netrun.plan.graph import Shape, Value

GROWTH = 768  # enough to change every later size, and a multiple of the usual total strides
STEPS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256)  # growths, of which some change any rounding


@dataclass(frozen=True)
class Axis:
    """Axes of the inputs that can change together."""

    name: str
    places: tuple[tuple[str, int], ...]  # (input, axis)
    spatial: bool

    def size(self, shapes: Shapes) -> int:
        name, axis = self.places[0]
        return shapes[name][axis]


def resized(shapes: Shapes, sizes: Mapping[Axis, int]) -> dict[str, Shape]:
    changes = {place: size for axis, size in sizes.items() for place in axis.places}
    return {name: tuple(changes.get((name, i), n) for i, n in enumerate(shape)) for name, shape in shapes.items()}


class Axes:
    """A net's free axes, and what changes in its layers when one of them does."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._shapes = dict(model.inputs)
        self.found: list[Axis] = []  # the numbers of regions, which follow the data and so cannot be fixed
        for step in model.steps(model.inputs) if any(wired.layer.proposes_regions for wired in model.layers) else ():
            if step.layer.proposes_regions:
                self._shapes.update(zip(step.wired.tops, (top.shape for top in step.tops), strict=True))
                self.found.append(
                    Axis(f"{step.wired.tops[0]}_count", tuple((top, 0) for top in step.wired.tops), False)
                )
        self.steps = model.steps({name: tuple(map(TracedSize, shape)) for name, shape in self._shapes.items()})
        self.free: list[Axis] = []
        # What each step, node, value and computed weight becomes at another size of the axis.
        self.counterparts: dict[Axis, dict[Any, Any]] = {}
        self._tried: dict[Axis, tuple[int, int]] = {}  # the declared size, and that other one
        self._near: dict[tuple[Axis, int], dict[Any, Any]] = {}  # counterparts too, by the growth
        for axis in itertools.chain(self._candidates(), self.found):
            if not any(set(axis.places) & set(known.places) for known in self.free):
                size = axis.size(self._shapes)
                trials = (size + GROWTH, 2 * size) if axis.spatial else (size + 1, 2 * size)
                for trial in trials:
                    if others := self._attempt({axis: trial}):
                        self.free += [axis] * (axis not in self.found)
                        self.counterparts[axis], self._tried[axis] = dict(_pairs(self.steps, others)), (size, trial)
                        break

    def declared(self, free: Collection[Axis]) -> dict[str, list[int | str]]:
        """The inputs' shapes, with names for the free sizes."""
        names, shapes = {place: axis.name for axis in free for place in axis.places}, self._model.inputs
        return {name: [names.get((name, i), size) for i, size in enumerate(shape)] for name, shape in shapes.items()}

    def varying(self, item: Any, read: Callable[[Any], Any]) -> frozenset[Axis]:
        """The axes that change what `read` gives for a step, a node, a value or a weight."""
        trials = self.counterparts.items()
        return frozenset(axis for axis, trial in trials if item in trial and read(trial[item]) != read(item))

    def is_steady(self, item: Any, read: Callable[[Any], Any], axes: Collection[Axis]) -> bool:
        """Whether `read` gives the same for a node at many sizes of these axes, whatever the strides round."""
        nearby = (self._nearby(axis, more) for axis in axes for more in STEPS)
        return not self.varying(item, read) and all(read(trial.get(item, item)) == read(item) for trial in nearby)

    def _nearby(self, axis: Axis, more: int) -> dict[Any, Any]:
        if (axis, more) not in self._near:
            others = self._attempt({axis: axis.size(self._shapes) + more})
            self._near[axis, more] = dict(_pairs(self.steps, others)) if others else {}
        return self._near[axis, more]

    def depends(self, value: Value, axis: int) -> frozenset[Axis]:
        """The axes that change this size."""
        return self.varying(value, lambda each: each.shape[axis : axis + 1])

    def name(self, value: Value, axis: int) -> str | None:
        """The name of the inputs' free axis that always has this size, if one has."""
        free, *others = self.depends(value, axis)
        sizes = value.shape[axis], self.counterparts[free][value].shape[axis]
        return free.name if sizes == self._tried[free] and not (others or free.spatial) else None

    def _candidates(self) -> Iterator[Axis]:
        shapes = self._model.inputs
        sequences = any(isinstance(wired.layer, Recurrent) for wired in self._model.layers)
        places = [(name, i) for name, shape in shapes.items() for i in range(len(shape))]
        for name, i in places:
            rank, spatial = len(shapes[name]), i > 1
            if (i == 1 and not sequences) or (spatial and rank < 4):
                continue
            if spatial:
                noun = ("width", "height", "depth", f"axis{i}")[min(rank - 1 - i, 3)]
            else:
                noun = "steps" if sequences and not i and rank < 4 else "batch"
            label = f"{name}_{noun}" if any(axis.name == noun for axis in self.free) else noun
            equal = [(n, j) for n, j in places if shapes[n][j] == shapes[name][i] and (j > 1) == spatial]
            for group in [(name, i)], [(n, j) for n, j in equal if j == i], equal if sequences else []:
                if group:
                    yield Axis(label, tuple(group), spatial)

    def _attempt(self, sizes: Mapping[Axis, int]) -> list[LayerStep] | None:
        try:
            return self._model.steps(resized(self._shapes, sizes))
        except DefinitionError:
            return None

    def trials(self, free: Collection[Axis]) -> list[Shapes]:
        """Shapes to check a conversion at: the declared image size, and another size of every free axis."""
        shapes = self._model.inputs
        counts = [axis for axis in free if not axis.spatial]
        sides = [axis for axis in free if axis.spatial]

        def first_that_fits(choices: Iterator[dict[Axis, int]]) -> Shapes:
            return resized(shapes, next(filter(self._attempt, choices), {}))

        def small(n: int) -> int:
            return 3 if n == 2 else 2

        other_counts = [{axis: change(axis.size(shapes)) for axis in counts} for change in (small, lambda n: 2 * n)]
        if not sides:
            return [first_that_fits(iter(other_counts))]
        changes = (lambda n: n // 2 + 3, lambda n: n // 2, lambda n: n + 3, lambda n: n + 32, lambda n: 2 * n)
        other_sides = [{axis: change(axis.size(shapes)) for axis in sides} for change in changes]
        other_sides = [sizes for sizes in other_sides if resized(shapes, sizes) != shapes]
        return [
            first_that_fits(iter([{axis: 1 for axis in counts if axis.name.endswith("batch")}])),
            first_that_fits(a | b for a, b in itertools.product(other_counts, other_sides)),
        ]


def _pairs(steps: Sequence[LayerStep], others: Sequence[LayerStep]) -> Iterator[tuple[Any, Any]]:
    for step, other in zip(steps, others, strict=True):
        yield from zip([step, *step.bottoms, *step.tops], [other, *other.bottoms, *other.tops], strict=True)
        if [type(node.op) for node in step.nodes] == [type(node.op) for node in other.nodes]:
            for mine, theirs in zip(step.nodes, other.nodes, strict=True):
                yield from zip([mine, *mine.writes()], [theirs, *theirs.writes()], strict=True)
            weights = zip(step.stored.values(), other.stored.values(), strict=False)
            yield from ((mine, theirs) for mine, theirs in weights if mine is not theirs)
