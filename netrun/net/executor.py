"""Keeps a net's programs, one for each set of shapes, over one arena, and moves the blobs between them."""

from collections import OrderedDict
from collections.abc import Collection, Hashable

from netrun.backends import Backend
from netrun.errors import require, suggestion
from netrun.net.blob import Blob
from netrun.net.parameters import Parameters
from netrun.net.program import Program
from netrun.net.report import Report
from netrun.net.tensor import Tensor
from netrun.net.trace import Trace
from netrun.net.wiring import Wiring
from netrun.plan.planner import make_plan

MOST_PROGRAMS = 32  # the least recently used ones are dropped


class Executor:
    def __init__(self, wiring: Wiring, backend: Backend, keep: Collection[str] | None, training: bool) -> None:
        self.wiring, self.backend, self.parameters = wiring, backend, Parameters(backend)
        self.all_layers = range(len(wiring.layers))
        self.moment = (0, 0)  # (iteration, passes made in it): what makes one pass's random draws differ from another's
        self.trace = Trace(wiring, self.parameters, {})
        self.parameters.allocate()

        weights = {loss.blob: loss.weight for loss in self.trace.losses}
        self.blobs: dict[str, Blob] = {}
        for name, versions in self.trace.versions.items():
            shape = versions[-1].value.shape
            self.blobs[name] = Blob(name, Tensor(backend, shape), Tensor(backend, shape, weights.get(name, 0)))
        for name in keep or ():
            require(name in self.blobs, f"cannot keep {name!r}: the net has no such blob{suggestion(name, self.blobs)}")
        self._lean = keep is not None
        if keep is not None:
            for name in self.blobs.keys() - {*keep, *wiring.inputs, *wiring.outputs}:
                self.blobs[name].kept = False
        self.has_backward = not self._lean or training or wiring.force_backward
        self._sources = {index: wired.layer for index, wired in enumerate(wiring.layers) if not wired.bottoms}
        self._batches: dict[int, Hashable] = {}

        self._shapes = self._upcoming(self.all_layers)
        self._cuts: frozenset[int] = frozenset()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._memory = backend.allocate(0)
        self._program: Program | None = None  # the one whose values are in the arena
        self._ran_forward = False

    def forward(self, layers: range) -> Report:
        """Parameters that Python holds must be synchronised around this, and around `backward`."""
        self.reshape(layers)
        program = self.program({layers.start, layers.stop})
        program.feed(layers, self.moment)
        self.moment = self.moment[0], self.moment[1] + 1
        program.forward(layers).run()
        self._ran_forward = True
        return program.report(layers)

    def backward(self, layers: range, accumulate: bool) -> None:
        require(self.has_backward, "a TEST net that is built with `keep` has no backward pass")
        require(self._ran_forward or not self._lean, "with `keep`, each backward pass needs a forward pass before it")
        # Gradients do not carry over from one plan to another, so the first partial pass makes room for all later ones.
        program = self.program(() if layers == self.all_layers else self.all_layers)
        program.backward(layers, accumulate).run()
        self._ran_forward = not self._lean

    def reshape(self, layers: range) -> None:
        """Take up the inputs' shapes, and those of the batches that these layers are about to read."""
        shapes = self._upcoming(layers)
        if shapes == self._shapes:
            return
        known = self._programs.get(shapes)
        inputs = {name: self.blobs[name].shape for name in self.wiring.inputs}
        self.trace = known.trace if known else Trace(self.wiring, self.parameters, inputs)
        self._shapes = shapes
        self._vacate(keep=bool(self._cuts) or layers != self.all_layers)
        for name, versions in self.trace.versions.items():
            self.blobs[name].reshape(*versions[-1].value.shape)

    def program(self, cuts: Collection[int] = ()) -> Program:
        """The program for the present shapes, in which a pass can start or stop at each of `cuts`."""
        new_cuts = {cut for cut in cuts if 0 < cut < len(self.all_layers)} - self._cuts
        if new_cuts:
            require(not self._lean, "a net that is built with `keep` can only run whole passes")
            self._cuts |= new_cuts
            self.replan()
        if self._program is None:
            self._program = self._programs.pop(self._shapes, None) or self._plan()
            self._programs[self._shapes] = self._program
            if len(self._programs) > MOST_PROGRAMS:
                self._programs.popitem(last=False)
            if self._cuts:  # a partial pass may read what nothing has written
                self.backend.write(self._memory, 0)
            self._program.load_constants()
        return self._program

    def replan(self) -> None:
        """Drop every program, but keep what the last forward pass left for a backward one."""
        old, ran_forward = self._program, self._ran_forward
        self._vacate(keep=True)
        self._programs.clear()
        self._memory = self.backend.allocate(0)
        if old and ran_forward and not self._lean:
            known = {value: old.arrays[value] for value in old.plan.lasting & old.plan.offsets.keys()}
            for _ in self.program().recompute(known):
                pass
            self._ran_forward = True

    def _upcoming(self, layers: range) -> Hashable:
        inputs = tuple(self.blobs[name].shape for name in self.wiring.inputs)
        self._batches.update((index, layer.upcoming()) for index, layer in self._sources.items() if index in layers)
        return inputs, *self._batches.values()

    def _vacate(self, keep: bool) -> None:
        for blob in self.blobs.values():
            for tensor in blob.values, blob.gradient:
                tensor.vacate(keep or tensor.given)
        self._program, self._ran_forward = None, False

    def _plan(self) -> Program:
        kept = [name for name, blob in self.blobs.items() if blob.kept]
        plan = make_plan(self.trace.request(kept, self._cuts, self.has_backward, not self._lean), self.backend)
        if plan.size > self._memory.size:
            self._programs.clear()
            self._memory = self.backend.allocate(plan.size)
        return Program(self.trace, plan, self.backend, self._memory, self.blobs)
