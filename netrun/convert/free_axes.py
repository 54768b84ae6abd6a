"""Finds the axes of a net's inputs that can take other sizes, by trying them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from netrun.convert.model import Model, Shapes, Step
from netrun.errors import DefinitionError
from netrun.layer_types.recurrent import Recurrent
from netrun.plan.graph import Shape, Value

GROWTH = 768  # enough to change every later size, and a multiple of the usual total strides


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
    def __init__(self, model: Model) -> None:
        self._model, self.steps = model, model.steps(model.inputs)
        self.free: list[Axis] = []
        self.sizes: dict[tuple[Value, int], set[Axis]] = defaultdict(set)  # what each size depends on
        self._equal: dict[tuple[Value, int], str] = {}  # the sizes that equal a free axis's
        self.structure: dict[Step, set[Axis]] = defaultdict(set)  # what each step's number of ops depends on
        for axis in self._candidates():
            if not any(set(axis.places) & set(known.places) for known in self.free):
                size = axis.size(model.inputs)
                trials = (size + GROWTH, 2 * size) if axis.spatial else (size + 1, 2 * size)
                for trial in trials:
                    if others := self._attempt({axis: trial}):
                        self._compare(axis, others, (size, trial))
                        break

    def declared(self, free: Collection[Axis]) -> dict[str, list[int | str]]:
        """The inputs' shapes, with names for the free sizes."""
        names, shapes = {place: axis.name for axis in free for place in axis.places}, self._model.inputs
        return {name: [names.get((name, i), size) for i, size in enumerate(shape)] for name, shape in shapes.items()}

    def name(self, value: Value, axis: int) -> str | None:
        """Of the inputs' free axis that always has this size."""
        return self._equal.get((value, axis)) if len(self.sizes[value, axis]) == 1 else None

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

    def _attempt(self, sizes: Mapping[Axis, int]) -> list[Step] | None:
        try:
            return self._model.steps(resized(self._model.inputs, sizes))
        except DefinitionError:
            return None

    def _compare(self, axis: Axis, others: list[Step], sizes: tuple[int, int]) -> None:
        self.free.append(axis)
        for step, other in zip(self.steps, others, strict=True):
            pairs = list(zip(step.tops, other.tops, strict=True))
            if len(step.nodes) == len(other.nodes):
                pairs += zip(
                    *([y for node in each.nodes for y in node.writes()] for each in (step, other)), strict=True
                )
            else:
                self.structure[step].add(axis)
            for mine, theirs in pairs:
                for i, (first, second) in enumerate(zip(mine.shape, theirs.shape, strict=False)):
                    if first != second:
                        self.sizes[mine, i].add(axis)
                    if (first, second) == sizes and not axis.spatial:
                        self._equal[mine, i] = axis.name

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
