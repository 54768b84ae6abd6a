"""Folded and packed weights. Every plan of a segment shares them, and they follow the parameters' changes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from netrun.net.runtime.parameters import StoredParameter, StoredParameters
from netrun.net.runtime.synced_array import Tensor, latest_disturbance
from netrun.plan.graph import Array, Node, Value, read_by, written_by
from netrun.plan.layout import Storage
from netrun.plan.planner import Plan

MOST_COPIES = 8  # of the weights; a plan that needs more by itself still gets them
LEAST_BUDGET = 2**28  # bytes; below this nothing is worth packing twice

Recipes = Mapping[Value, Hashable]  # equal recipes give equal arrays, in whichever plan


def recipes_of(plan: Plan) -> Recipes:
    """How each of the plan's prepared values is made."""
    recipes: dict[Value, Hashable] = {}
    for node in plan.preparation:
        inputs = tuple(recipes.get(value, value) for value in node.inputs)
        for slot, value in enumerate(node.outputs):
            if value:
                recipes[value] = node.op, inputs, slot, value.shape, plan.storage[value]
    return {value: recipes[value] for value in plan.prepared}


@dataclass
class _Entry:
    value: Value
    array: Array
    nodes: list[Node]
    storage: Mapping[Value, Storage]
    sources: dict[Value, Tensor]
    versions: list[object] | None = None


class Prepared:
    """Other shapes may want the weights packed another way. The least recently used copies go, to keep to a budget."""

    def __init__(self, parameters: StoredParameters) -> None:
        self._parameters, self._backend = parameters, parameters.backend
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._touched: Recipes = {}

    def surplus(self, plan: Plan, recipes: Recipes, alone: bool) -> set[Hashable]:
        """The recipes of what must be dropped before the plan's values are made: all others, if it is `alone`."""
        self.touch(recipes)
        wanted = {recipe: self._size(value, plan.storage[value]) for value, recipe in recipes.items()}
        others = {recipe: entry.array.nbytes for recipe, entry in self._entries.items() if recipe not in wanted}
        excess = sum(wanted.values()) + sum(others.values()) - max(MOST_COPIES * self._parameters.size, LEAST_BUDGET)
        dropped = set()
        for recipe, size in others.items():
            if excess > 0 or alone:
                dropped.add(recipe)
                excess -= size
        return dropped

    def drop(self, recipes: Iterable[Hashable]) -> None:
        for recipe in recipes:
            del self._entries[recipe]

    def touch(self, recipes: Recipes) -> None:
        """Count these as just used."""
        for recipe in () if recipes is self._touched else recipes.values():
            if recipe in self._entries:
                self._entries.move_to_end(recipe)
        self._touched = recipes

    def provide(self, plan: Plan, recipes: Recipes, used: Iterable[StoredParameter]) -> dict[Value, Array]:
        """The arrays of the plan's prepared values."""
        if missing := {recipe: value for value, recipe in recipes.items() if recipe not in self._entries}:
            makers = {value: node for node in plan.preparation for value in node.writes()}
            weights = {p.value: p.values for p in used}
            for recipe, value in missing.items():
                nodes = [*dict.fromkeys(_leading_to(value, makers))]
                storage = {each: plan.storage[each] for each in written_by(nodes)}
                sources = {each: weights[each] for each in read_by(nodes) if each in weights}
                self._entries[recipe] = _Entry(value, self._allocate(value, storage[value]), nodes, storage, sources)
        return {value: self._entries[recipe].array for value, recipe in recipes.items()}

    def refresher(self, recipes: Iterable[Hashable]) -> Callable[[], None]:
        """A call that brings these up to date."""
        entries = [self._entries[recipe] for recipe in recipes]
        tensors = [*dict.fromkeys(tensor for entry in entries for tensor in entry.sources.values())]
        seen: list[object] = []
        calm: object = None

        def refresh() -> None:
            nonlocal calm
            if (latest := latest_disturbance()) is calm:
                return
            versions = [tensor.version for tensor in tensors]
            if versions == seen:  # which those of volatile weights never are
                calm = latest
                return
            for entry in entries:
                self._refresh(entry)
            seen[:] = versions

        return refresh

    def _refresh(self, entry: _Entry) -> None:
        versions = [tensor.version for tensor in entry.sources.values()]
        if versions != entry.versions:
            arrays = {value: tensor.array for value, tensor in entry.sources.items()} | {entry.value: entry.array}
            arrays |= {v: self._allocate(v, storage) for v, storage in entry.storage.items() if v is not entry.value}
            self._backend.bind(entry.nodes, arrays)()
            self._backend.synchronize()  # before the values in between are freed
            entry.versions = versions

    def _size(self, value: Value, storage: Storage) -> int:
        return self._backend.size_of(value, storage.dtype)

    def _allocate(self, value: Value, storage: Storage) -> Array:
        return self._backend.view(self._backend.allocate(self._size(value, storage)), 0, value, *storage)


def _leading_to(value: Value, makers: Mapping[Value, Node]) -> Iterator[Node]:
    """The nodes that the value depends on, each after those that it does."""
    if node := makers.get(value):
        for each in node.reads():
            yield from _leading_to(each, makers)
        yield node
