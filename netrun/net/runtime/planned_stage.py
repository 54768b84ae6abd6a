"""A run of layers that is planned as one. It keeps its blobs right as shapes and kinds of pass change."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from netrun.errors import DefinitionError, NetrunError, require
from netrun.net.definition.gradient_flow import Flow
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import Wiring
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.bound_plan import Bind, Fed, Program
from netrun.net.runtime.hidden.blobs import HiddenBlobs
from netrun.net.runtime.packed_weights import Prepared
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.pass_result import Check
from netrun.net.runtime.plan_request import plan_request
from netrun.net.runtime.sizes.programs import Programs
from netrun.net.runtime.tracer import Traced, Tracer
from netrun.plan.planner import Plan, make_plan

MOST_CUTS = 6  # each new one takes a new plan, so past this many every layer is cut off
PATIENCE = 16  # whole passes in a row, after which the cuts are dropped and blobs hidden again; it doubles each time


class Segment:
    """A run of layers that is planned as one.

    Its whole passes hide the blobs that are not `stored`, unless a script runs partial or backward passes.
    If the net `learns`, a script is taken to do so until it proves otherwise.
    Its state changes in an order that leaves it usable after an interrupt at any point.
    """

    flow: Flow | None  # None if there is no backward pass

    def __init__(
        self,
        wiring: Wiring,
        parameters: StoredParameters,
        layers: range,
        blobs: Mapping[str, Blob],
        stored: Collection[str],
        lean: bool,
        learns: bool,
    ) -> None:
        self.layers, self._wiring, self._parameters, self._lean = layers, wiring, parameters, lean
        self._backend, self._tracer = parameters.backend, Tracer(wiring, parameters, layers, blobs)
        graph = self._tracer.first
        self._blobs = {name: blobs[name] for name in graph.versions}
        for name, default in graph.defaults.items():
            blobs[name].values.default, blobs[name].kept = default, True
        self.hidden = HiddenBlobs(parameters, self._blobs, self._blobs if lean else {*stored, *graph.inputs})
        self._learns, self._hiding = learns, not learns
        self._backward_due = self._has_diffs = False
        self._made = self._remade(layers)
        self._shape_blobs(graph)
        self._traced = self._tracer.label(graph)
        self._cuts: frozenset[int] = frozenset()
        self._whole_passes, self._patience = 0, PATIENCE
        self._forget()
        self._program: Program | None = None  # the one whose values are in the arena
        self._lacking = set(layers)  # the layers whose forward results are not there
        self.fed: Fed = {}

    def forward(self, layers: range, moment: tuple[int, ...], backward_follows: bool = False) -> Sequence[Check]:
        self._backward_due = False
        self._take_shapes(layers)
        if whole := layers == self.layers:
            self._get_ready(backward_follows)
        else:
            self._cut(self.layers if len(layers) == 1 and self._cuts else (layers.start, layers.stop))
        program = self._program or self.program()
        bound = program.forward(layers)
        if bound.feeding:
            program.feed(bound.feeding, moment, self.fed)
        if whole:
            self.hidden.before_pass(program, backward_follows)
        bound.run()
        self._backward_due = backward_follows
        if self._lacking:
            self._lacking.difference_update(layers)
        return bound.checks

    def backward(self, layers: range, accumulate: bool, current: set[str] | None, bind: Bind | None = None) -> None:
        """Run these layers backward.

        `current` names the blobs whose diffs hold this pass's gradients, and is kept so. One stage needs none.
        """
        assert self.flow
        if layers != self.layers:
            self.unfuse()  # gradients do not carry over from one plan to another, so this makes room for all passes
        elif not self._backward_due:
            self._show_all()
        self._backward_due, self._has_diffs = False, True
        require(not (self._lean and self._lacking), "with `keep`, each backward pass needs a forward pass before it")
        running = self._cover(layers, self.flow)
        program = self.program()
        if self._lacking and not self._lacking.isdisjoint(running):
            self._restore(program, running.stop, self.flow)
        if current is not None and layers.stop == self.layers.stop:
            for name in self.flow.reached(layers.stop).intersection(self._blobs) - current:
                self._blobs[name].tensor(diff=True).replace(0)
        if self._lean:
            self._lacking = set(self.layers)
        if running:
            program.backward(running, accumulate, bind).run()
        if current is not None and layers.start == self.layers.start:
            graph = program.graph
            current.difference_update(graph.versions)
            current.update(name for name, (_, value) in graph.inputs.items() if value in program.plan.gradients)

    def reshape(self) -> None:
        """Take up the inputs' shapes, and those of the batches that are about to be read."""
        self._take_shapes(self.layers)
        self._shape_blobs(self._traced.graph)

    def resume(self, fed: Fed) -> None:
        """Go on from the segment that this one is a copy of, once the blobs are as they were there."""
        self.fed = fed
        with suppress(NetrunError):  # the next forward pass reports shapes that do not fit
            self._switch(self._tracer.choose(self.layers, self._traced, self._programs.graph))

    def unfuse(self) -> None:
        """Let a pass start or stop at any layer."""
        self._cut(self.layers)

    def program(self) -> Program:
        """The program for the shapes that were last taken up."""
        if self._program is None:
            program = self._programs.get(self._traced, self._plan)
            if self._cuts:  # a partial pass may read what nothing has written
                self._backend.write(self._programs.memory[: program.size], 0)
            program.load_constants()
            self._program = program
        return self._program

    def first_not_finite(self) -> str | None:
        return self.program().first_not_finite()

    def _get_ready(self, backward_follows: bool) -> None:
        """Before a whole forward pass: take up the fastest plans that suit what the script has been doing."""
        if not backward_follows:
            self.hidden.protect_diffs()
        outdated = self.hidden.take_wishes() and self._hiding
        if self._cuts or (self.hidden.names and not self._hiding):
            self._whole_passes += 1
            if outdated := self._whole_passes > self._patience:
                self._patience *= 2
            outdated |= backward_follows and not self._has_diffs  # a solver's first iteration
        if outdated:
            self._vacate(() if self._has_diffs and not backward_follows else self._made)
            self._cuts, self._hiding = frozenset(), True
            self._forget(packed=False)

    def _show_all(self) -> None:
        """Store every blob, and all that a backward pass reads."""
        self._whole_passes = 0
        if self._hiding and not self._lean:
            self._replan(self._cuts)
        self._hiding = False

    def _remade(self, layers: range) -> set[str]:
        """The blobs whose values a forward pass of these layers replaces unread."""
        tops = {top for wired in self._wiring.layers[layers.start : layers.stop] for top in wired.tops}
        return tops.difference(self._wiring.entering(layers))

    def _take_shapes(self, layers: range) -> None:
        """For a forward pass of these layers."""
        traced = self._tracer.choose(layers, self._traced, self._programs.graph)
        if traced is not self._traced:
            same_shapes = traced.key[1:] == self._traced.key[1:]
            self._switch(traced, () if same_shapes else self._made if layers == self.layers else self._remade(layers))
        if layers == self.layers and self._shaped is not traced.graph:
            self._shape_blobs(traced.graph)

    def _switch(self, traced: Traced, remade: Collection[str] = ()) -> None:
        """Every blob keeps its values, unless it is about to be `remade`."""
        self._vacate(remade)
        if traced.generation != self._traced.generation:
            self._forget()
        self._traced = traced

    def _cover(self, layers: range, flow: Flow) -> range:
        """The part of a backward pass that has work to do, once the graph has that part."""
        last, wired = self._traced, self._wiring.layers
        if last.covers(layers) and last.generation == self._parameters.generation:
            return layers
        traced = last.graph.span
        needed = [*traced, *(index for index in layers if flow.runs[index] and wired[index].bottoms)]
        wanted = range(min(needed), max(needed) + 1)
        if wanted != traced or last.generation != self._parameters.generation:
            wider = self._tracer.choose(wanted, last, self._programs.graph)
            if not self._tracer.fits(wider, traced):
                raise DefinitionError(
                    f"{wired[traced.start].place}: its bottoms were reshaped for the forward pass that started here, "
                    "so they no longer fit the layers before it; end the backward pass here too"
                )
            self._switch(wider)
        return range(max(layers.start, wanted.start), min(layers.stop, wanted.stop))

    def _restore(self, program: Program, stop: int, flow: Flow) -> None:
        """Before a backward pass of layers that have had no forward pass in this program: their blobs stand for it."""
        graph, wired = program.graph, self._wiring.layers
        lacking = self._lacking.intersection(range(graph.span.start, stop))
        overwriting = {layer for name in graph.inputs for layer, _ in graph.versions[name][1:] if wired[layer].bottoms}
        for index in lacking & {*overwriting, *(layer for layer, _, _ in self._parameters.states)}:
            require(not flow.runs[index], f"{wired[index].place}: its backward pass needs a forward pass before it")
        self._parameters.enter([wired[index] for index in lacking])
        program.restore(lacking, set(graph.span) - self._lacking, self.fed)
        self._lacking -= lacking

    def _cut(self, cuts: Collection[int]) -> None:
        """Let a pass start or stop before each of these layers."""
        self._whole_passes, inner = 0, self.layers[1:]
        if len(self._cuts) < len(inner) and not self._cuts.issuperset(wanted := [c for c in cuts if c in inner]):
            require(not self._lean, "a net that is built with `keep` can only run whole passes")
            self._replan(self._cuts.union(wanted if len(self._cuts) < MOST_CUTS else inner))

    def _replan(self, cuts: frozenset[int]) -> None:
        """Drop every program and hide no blob, but keep what the last forward pass left for a backward one."""
        old, lacking = self._program, self._lacking
        values = {id(array): value for value, array in old.arrays.items()} if old else {}
        homes = {blob.values: values.get(id(blob.values.array)) for blob in self._blobs.values()}
        if old and lacking.issuperset(old.graph.span):
            old = None
        elif old and old.hidden:
            homes |= {self._blobs[name].values: old.graph.versions[name][-1].value for name in old.hidden}
            old = self.hidden.stand_in()
        self._vacate()
        self._cuts, self._hiding = cuts, False
        self._forget()
        if old:
            program = self.program()
            program.take_over(old)
            for tensor, value in homes.items():
                if value in program.plan.lasting and value in program.arrays and value.shape == tensor.shape:
                    tensor.array = program.arrays[value]
            self._lacking = lacking

    def _forget(self, packed: bool = True) -> None:
        """Drop the programs and their memory; with `packed`, even the weights that the next one could use."""
        prepared = Prepared(self._parameters) if packed else self._programs.prepared
        resizable = not (self._learns or self._cuts)  # training must not depend on which shapes came before
        self._programs: Programs = Programs(self._parameters, self._tracer, self.hidden.twins, prepared, resizable)

    def _shape_blobs(self, graph: NetGraph) -> None:
        shapes: Mapping[str, Any] = graph.shapes
        for name, blob in self._blobs.items():
            blob.values.reshape(shapes[name])
        self._shaped = graph

    def _vacate(self, remade: Collection[str] = ()) -> None:
        self.hidden.vacate(remade)
        own = set(map(id, self._program.storage())) if self._program else ()
        for name, blob in self._blobs.items():
            for tensor in blob.values, blob.gradient:
                if tensor.array is not None and id(tensor.array) in own:
                    tensor.vacate(keep=tensor.given or name not in remade)
        self._program, self._lacking = None, set(self.layers)

    def _plan(self, graph: NetGraph) -> tuple[Plan, frozenset[str]]:
        hidden = self.hidden.of(graph) if self._hiding else frozenset()
        kept = [name for name in self.hidden.twins if name in graph.versions and name not in hidden]
        flow = self.flow if self._learns or not hidden else None
        request = plan_request(graph, kept, self._cuts, flow, repeatable=not (self._lean or hidden))
        return make_plan(request, self._backend), hidden
