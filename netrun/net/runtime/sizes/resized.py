"""Programs that come from a recording of how another size was planned. Only their forward pass is built at once."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from netrun.net.definition.graph import NetGraph
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.bound_plan import Pass, Program
from netrun.net.runtime.packed_weights import Prepared
from netrun.net.runtime.parameters import StoredParameters
from netrun.plan import symbolic
from netrun.plan.graph import Array, Shape, Value
from netrun.plan.planner import Plan

_AT_ONCE = "recipes", "size", "hidden", "constants", "states"  # what a whole forward pass asks of a program


class Sketch(NamedTuple):
    """What a recording gives for some shapes."""

    span: range
    shapes: Mapping[str, Shape | None]
    forward: Pass
    members: dict[str, Any]
    memory: Array
    rest: Callable[[], tuple[dict[str, Any], Plan, list[Value]]]  # the graph's members, the plan, and `homes`' values

    @classmethod
    def of(cls, program: Program, memory: Array) -> "Sketch":
        """Call this in a recording."""
        graph, forward = program.graph, program.forward(program.graph.span)
        values = {id(array): value for value, array in program.arrays.items()}
        rest = symbolic.later((vars(graph), program.plan, [values[id(array)] for array in _homes(forward)]))
        return cls(graph.span, graph.shapes, forward, {name: getattr(program, name) for name in _AT_ONCE}, memory, rest)


class _ResizedGraph(NetGraph):
    """Knows its blobs' shapes, and works out the rest when that is first asked for."""

    def __init__(self, sketch: Sketch) -> None:
        self.span, self._shapes, self._rest = sketch.span, sketch.shapes, sketch.rest

    @property
    def shapes(self) -> Mapping[str, Shape | None]:
        return self._shapes

    @functools.cached_property
    def rest(self) -> tuple[dict[str, Any], Plan, list[Value]]:
        return self._rest()

    def __getattr__(self, name: str) -> Any:
        vars(self).update(self.rest[0])
        return object.__getattribute__(self, name)


class ResizedProgram(Program):
    """It becomes an ordinary program when anything but a whole forward pass is first asked of it."""

    graph: _ResizedGraph

    def __init__(
        self, sketch: Sketch, parameters: StoredParameters, prepared: Prepared, blobs: Mapping[str, Blob]
    ) -> None:
        vars(self).update(sketch.members)
        self.graph, self.backend, self._forward = (
            _ResizedGraph(sketch),
            parameters.backend,
            {sketch.span: sketch.forward},
        )
        self._sketch, self._parameters, self._prepared, self._all_blobs = sketch, parameters, prepared, blobs

    def storage(self) -> Collection[Array]:
        return super().storage() if "arrays" in vars(self) else _homes(self._sketch.forward)

    def __getattr__(self, name: str) -> Any:
        sketch, (_, plan, values) = self._sketch, self.graph.rest
        whole = Program(
            self.graph,
            self._parameters,
            plan,
            self._prepared,
            self.recipes,
            sketch.memory,
            self._all_blobs,
            self.hidden,
        )
        whole.arrays.update(zip(values, _homes(sketch.forward), strict=True))
        vars(self).update(vars(whole) | vars(self))
        return object.__getattribute__(self, name)


def _homes(forward: Pass) -> list[Array]:
    """The arrays that the pass leaves blobs in."""
    return [array for _, array in (*forward.entries, *forward.exits)]
