"""Plans a segment for each set of shapes, over one arena. Where the shapes keep changing, it plans for many at once."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from netrun.net.definition.graph import NetGraph
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.bound_plan import Program
from netrun.net.runtime.packed_weights import Prepared, recipes_of
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.sizes.resized import ResizedProgram, Sketch
from netrun.net.runtime.tracer import Key, Traced, Tracer
from netrun.plan import symbolic
from netrun.plan.graph import Array, Shape
from netrun.plan.planner import Plan

# The least recently used programs are dropped, once there are more than this many of the largest size.
MOST_PROGRAMS = 32
MOST_NODES = 4096  # in all; a small net keeps more programs
MOST_STATES = 64  # batch sizes for which recurrent layers keep a state, before the older ones start afresh
GROWTH = 1.25  # of an arena on the host, where what is never touched takes no memory
OWN_PLANS = 16  # shapes that are planned one by one, before any planning is recorded, which takes ten times as long
LARGEST_RECORDED = 2**26  # bytes of an arena; the pass then takes much longer than its planning
SMALLEST_SHARE = 8  # a recording serves inputs this many times smaller than its example's

Planner = Callable[[NetGraph], tuple[Plan, frozenset[str]]]  # gives a graph's plan, and the blobs that it hides


@dataclass
class _Arena:
    """Where recordings find the newest memory."""

    memory: Array


class Programs:
    """A segment's programs, which are all planned alike. If they are `resizable`, recordings may make them."""

    def __init__(
        self,
        parameters: StoredParameters,
        tracer: Tracer,
        blobs: Mapping[str, Blob],
        prepared: Prepared,
        resizable: bool,
    ) -> None:
        self._parameters, self._backend, self._tracer, self._blobs = parameters, parameters.backend, tracer, blobs
        self.prepared = prepared
        self._arena = _Arena(self._backend.allocate(0))
        self._programs: OrderedDict[Key, Program] = OrderedDict()
        self._total = 0  # of their sizes
        self._generation, self._resizable = parameters.generation, resizable and self._backend.xp is np
        self.shortcuts = symbolic.Shortcuts(OWN_PLANS)
        self._first: tuple[Shape, ...] | None = None
        self._varying: set[tuple[int, int]] = set()  # the inputs' axes that have had other sizes than the first

    @property
    def memory(self) -> Array:
        return self._arena.memory

    def graph(self, key: Key) -> NetGraph | None:
        """The graph for this key, if it can be had without running the layers."""
        generation, start, shapes, batches = key
        unseen = key not in self._programs and (generation, start) == (self._generation, self._tracer.layers.start)
        if unseen and self._resizable and (sketch := self.shortcuts.find(shapes, batches)):
            self._add(key, ResizedProgram(sketch, self._parameters, self.prepared, self._blobs))
        return program.graph if (program := self._programs.get(key)) else None

    def get(self, traced: Traced, planner: Planner) -> Program:
        key, graph, _ = traced
        program = self._programs.get(key)
        if program and program.graph is graph:
            self.prepared.touch(program.recipes)
            self._programs.move_to_end(key)
        else:
            self._add(key, program := self._plan(traced, planner))
        if len(self._parameters.states) > MOST_STATES * len(self._tracer.first.states) > 0:
            self._drop_idle_states()
        return program

    def _add(self, key: Key, program: Program) -> None:
        self._drop(key)
        self._programs[key], self._total = program, self._total + program.size
        while len(self._programs) > MOST_PROGRAMS and (
            len(self._programs) * len(self._tracer.first.nodes) > MOST_NODES
            or self._total > MOST_PROGRAMS * self.memory.size
        ):
            self._drop(next(iter(self._programs)))

    def _drop(self, key: Key) -> None:
        if program := self._programs.pop(key, None):
            self._total -= program.size

    def _drop_idle_states(self) -> None:
        """Those of the shapes that no program has any longer."""
        states = self._parameters.states
        used = {id(array) for program in self._programs.values() for array in program.states.values()}
        for key in [key for key, array in states.items() if key[0] in self._tracer.layers and id(array) not in used]:
            del states[key]

    def _plan(self, traced: Traced, planner: Planner) -> Program:
        (_, _, shapes, batches), graph, _ = traced
        plan, hidden = planner(graph)
        recipes = recipes_of(plan)
        if surplus := self.prepared.surplus(plan, recipes, alone=self._first is None):
            for key in [key for key, each in self._programs.items() if not surplus.isdisjoint(each.recipes.values())]:
                self._drop(key)
            self.shortcuts.clear()
            self.prepared.drop(surplus)
        self._first = self._first or shapes
        for index, (first, shape) in enumerate(zip(self._first, shapes, strict=False)):
            self._varying.update((index, axis) for axis, side in enumerate(shape) if first[axis : axis + 1] != (side,))
        worthwhile = self.shortcuts.is_due() and graph.span == self._tracer.layers and plan.size <= LARGEST_RECORDED
        if worthwhile and not self.shortcuts.find(shapes, batches):  # the first try may only have lacked workspace
            self.prepared.provide(plan, recipes, graph.used)
            self.shortcuts.record(functools.partial(self._sketch, traced.key, planner), shapes, batches)
        self._reserve(plan.size)
        return Program(graph, self._parameters, plan, self.prepared, recipes, self.memory, self._blobs, hidden)

    def _sketch(self, example: Key, planner: Planner, shapes: tuple[Shape, ...], batches: object) -> Sketch:
        """Plans for symbolic shapes. Its comparisons say which shapes the result is for."""
        _ = batches == example[3], SMALLEST_SHARE * sum(map(math.prod, shapes)) >= sum(map(math.prod, example[2]))
        shapes = tuple(
            tuple(side if (index, axis) in self._varying else int(side) for axis, side in enumerate(shape))
            for index, shape in enumerate(shapes)
        )
        plan, hidden = planner(graph := self._tracer.whole(shapes))
        self._reserve(plan.size)
        memory = symbolic.live(getattr)(self._arena, "memory")
        program = Program(graph, self._parameters, plan, self.prepared, recipes_of(plan), memory, self._blobs, hidden)
        return Sketch.of(program, memory)

    def _reserve(self, size: int) -> None:
        if size > self.memory.size:
            size = max(size, int(GROWTH * self.memory.size) * (self._backend.xp is np))
            self._programs.clear()
            self._arena.memory, self._total = self._backend.allocate(0), 0  # the old one is freed first
            self._arena.memory = self._backend.allocate(size)
