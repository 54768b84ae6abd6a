"""A run of layers that is planned as one. It keeps a program for each set of shapes, over one arena."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping

from netrun.errors import require
from netrun.net.blob import Blob
from netrun.net.flow import Flow
from netrun.net.parameters import Parameters
from netrun.net.prepared import Prepared
from netrun.net.program import Bind, Program
from netrun.net.report import Check
from netrun.net.trace import Trace
from netrun.net.wiring import Wiring
from netrun.plan.planner import make_plan

# The least recently used programs are dropped, once there are more than this many of the largest size.
MOST_PROGRAMS = 32
MOST_NODES = 4096  # in all; a small net keeps more programs


class Segment:
    flow: Flow | None  # None if there is no backward pass

    def __init__(
        self, wiring: Wiring, parameters: Parameters, layers: range, blobs: Mapping[str, Blob], lean: bool
    ) -> None:
        self.layers, self._wiring, self._parameters, self._lean = layers, wiring, parameters, lean
        self._backend = parameters.backend
        entering = wiring.entering(layers)
        self.trace = Trace(wiring, parameters, layers, {name: blobs[name].shape for name in entering})
        self._blobs = {name: blobs[name] for name in self.trace.versions}
        self._inputs = {name: blobs[name] for name in self.trace.inputs}
        for name, default in self.trace.defaults.items():
            blobs[name].values.default, blobs[name].kept = default, True
        self._shape_blobs()
        self._sources = {i: wiring.layers[i].layer for i in layers if not wiring.layers[i].bottoms}
        self._batches: dict[int, Hashable] = {}
        self._shapes = self._upcoming(layers)
        self._cuts: frozenset[int] = frozenset()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._memory, self._prepared = self._backend.allocate(0), Prepared(parameters)
        self._program: Program | None = None  # the one whose values are in the arena
        self._ran_forward = False

    def forward(self, layers: range, moment: tuple[int, ...]) -> list[Check]:
        self.reshape(layers)
        program = self.program(() if layers == self.layers else (layers.start, layers.stop))
        program.prepare()
        program.feed(layers, moment)
        program.forward(layers).run()
        self._ran_forward = True
        return program.checks(layers)

    def backward(self, layers: range, accumulate: bool, current: set[str] | None, bind: Bind | None = None) -> None:
        """`current` names the blobs whose diffs hold this pass's gradients, and is kept so. One stage needs none."""
        require(self._ran_forward or not self._lean, "with `keep`, each backward pass needs a forward pass before it")
        # Gradients do not carry over from one plan to another, so the first partial pass makes room for all later ones.
        program = self.program(() if layers == self.layers else self.layers)
        if current is not None and self.flow and layers.stop == self.layers.stop:
            for name in self.flow.reached[layers.stop].intersection(self._blobs) - current:
                self._blobs[name].gradient.replace(0)
        program.prepare()
        program.backward(layers, accumulate, bind).run()
        self._ran_forward = not self._lean
        if current is not None and layers.start == self.layers.start:
            current.difference_update(self._blobs)
            current.update(name for name, (_, value) in self.trace.inputs.items() if value in program.plan.gradients)

    def reshape(self, layers: range) -> None:
        """Take up the inputs' shapes, and those of the batches that these layers are about to read."""
        shapes = self._upcoming(layers)
        if shapes == self._shapes:
            return
        known, inputs = self._programs.get(shapes), {name: blob.shape for name, blob in self._inputs.items()}
        self.trace = known.trace if known else Trace(self._wiring, self._parameters, self.layers, inputs)
        self._shapes = shapes
        self._vacate(keep=bool(self._cuts) or layers != self.layers)
        self._shape_blobs()

    def program(self, cuts: Collection[int] = ()) -> Program:
        """The program for the present shapes, in which a pass can start or stop at each of `cuts`."""
        if cuts and (new_cuts := {cut for cut in cuts if cut in self.layers[1:]} - self._cuts):
            require(not self._lean, "a net that is built with `keep` can only run whole passes")
            self._cuts |= new_cuts
            self.replan()
        if self._program is None:
            known = self._programs.pop(self._shapes, None)
            self._program = self._programs[self._shapes] = known or self._plan()
            while not known and self._holds_too_many():
                self._programs.popitem(last=False)
            if self._cuts:  # a partial pass may read what nothing has written
                self._backend.write(self._memory, 0)
            self._program.load_constants()
        return self._program

    def replan(self) -> None:
        """Drop every program, but keep what the last forward pass left for a backward one."""
        old, ran_forward = self._program, self._ran_forward
        self._vacate(keep=True)
        self._programs.clear()
        self._memory, self._prepared = self._backend.allocate(0), Prepared(self._parameters)
        if old and ran_forward and not self._lean:
            known = {value: old.arrays[value] for value in old.plan.lasting & old.plan.offsets.keys()}
            for _ in self.program().recompute(known):
                pass
            self._ran_forward = True

    def first_not_finite(self) -> str | None:
        return self.program().first_not_finite()

    def _holds_too_many(self) -> bool:
        return len(self._programs) > MOST_PROGRAMS and (
            len(self._programs) * len(self.trace.nodes) > MOST_NODES
            or sum(program.plan.size for program in self._programs.values()) > MOST_PROGRAMS * self._memory.size
        )

    def _shape_blobs(self) -> None:
        for name, blob in self._blobs.items():
            blob.reshape(*self.trace.versions[name][-1].value.shape)

    def _upcoming(self, layers: range) -> Hashable:
        self._batches.update((index, layer.upcoming()) for index, layer in self._sources.items() if index in layers)
        return *(blob.shape for blob in self._inputs.values()), *self._batches.values()

    def _vacate(self, keep: bool) -> None:
        own = set(map(id, self._program.arrays.values())) if self._program else ()
        for blob in self._blobs.values():
            for tensor in blob.values, blob.gradient:
                if id(tensor.array) in own:
                    tensor.vacate(keep or tensor.given)
        self._program, self._ran_forward = None, False

    def _plan(self) -> Program:
        kept = {name: blob for name, blob in self._blobs.items() if blob.kept}
        plan = make_plan(self.trace.request(kept, self._cuts, self.flow, not self._lean), self._backend)
        if plan.size > self._memory.size:
            self._programs.clear()
            self._memory = self._backend.allocate(plan.size)
        return Program(self.trace, plan, self._prepared, self._memory, kept)
