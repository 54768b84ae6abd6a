"""Folded and packed weights. Every plan of a segment shares them, and they follow the parameters' changes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from netrun.net.parameters import Parameters
from netrun.net.tensor import Tensor
from netrun.plan.fusion import prune
from netrun.plan.graph import Array, Node, Value, read_by, written_by
from netrun.plan.layout import Storage
from netrun.plan.planner import Plan


@dataclass
class _Entry:
    value: Value
    array: Array
    nodes: list[Node]
    storage: Mapping[Value, Storage]
    sources: dict[Value, Tensor]
    versions: list[object] | None = None


class Prepared:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._backend = parameters, parameters.backend
        self._entries: dict[Hashable, _Entry] = {}

    def provide(self, plan: Plan) -> tuple[dict[Value, Array], Callable[[], None]]:
        """The arrays of the plan's prepared values, and a call that brings them up to date."""
        recipes: dict[Value, Hashable] = {}
        for node in plan.preparation:
            inputs = tuple(recipes.get(value, value) for value in node.inputs)
            for slot, value in enumerate(node.outputs):
                if value:
                    recipes[value] = node.op, inputs, slot, value.shape, plan.storage[value]
        for value in plan.prepared:
            if recipes[value] not in self._entries:
                self._entries[recipes[value]] = self._entry(plan, value)
        entries = {value: self._entries[recipes[value]] for value in plan.prepared}
        tensors = [*dict.fromkeys(tensor for entry in entries.values() for tensor in entry.sources.values())]
        seen: list[object] = []

        def refresh() -> None:
            versions = [tensor.version for tensor in tensors]
            if versions != seen:
                for entry in entries.values():
                    self._refresh(entry)
                seen[:] = versions

        return {value: entry.array for value, entry in entries.items()}, refresh

    def _entry(self, plan: Plan, value: Value) -> _Entry:
        needed = {node.output for node in prune(plan.preparation, [value])}
        nodes = [node for node in plan.preparation if node.output in needed]  # with all their outputs
        read, storage = read_by(nodes), {each: plan.storage[each] for each in written_by(nodes)}
        sources = {p.value: p.values for p in self._parameters.owned if p.value in read}
        return _Entry(value, self._allocate(value, storage[value]), nodes, storage, sources)

    def _refresh(self, entry: _Entry) -> None:
        versions = [tensor.version for tensor in entry.sources.values()]
        if versions != entry.versions:
            arrays = {value: tensor.array for value, tensor in entry.sources.items()} | {entry.value: entry.array}
            arrays |= {v: self._allocate(v, storage) for v, storage in entry.storage.items() if v is not entry.value}
            self._backend.bind(entry.nodes, arrays)()
            self._backend.synchronize()  # before the values in between are freed
            entry.versions = versions

    def _allocate(self, value: Value, storage: Storage) -> Array:
        return self._backend.view(
            self._backend.allocate(self._backend.size_of(value, storage.narrow)), 0, value, *storage
        )
