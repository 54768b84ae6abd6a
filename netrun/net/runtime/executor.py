"""Runs a net's passes over its stages: planned segments, and the host layers between them."""

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from netrun.backends import Backend
from netrun.errors import require, suggestion
from netrun.layer_types.on_host.host import HostLayer
from netrun.net.caffe_splits import list_layers
from netrun.net.definition.gradient_flow import Flow
from netrun.net.definition.wiring import Wired, Wiring
from netrun.net.runtime.array_kinds import Alias, Overwritten
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.bound_plan import Bind, Program
from netrun.net.runtime.host_stage import HostStage
from netrun.net.runtime.parameters import StoredParameters
from netrun.net.runtime.pass_result import Check, GivenBatch, Report
from netrun.net.runtime.planned_stage import Segment
from netrun.net.runtime.synced_array import Tensor

Stage = Segment | HostStage


class Hooks(NamedTuple):
    """Functions to call with each layer's index. While there are any, a pass runs one layer at a time."""

    before: list[Callable[[int], None]]
    after: list[Callable[[int], None]]


class GradientSum:
    """What scripts give as a hook to have gradients summed over the ranks. The solver does that without hooks."""


class Executor:
    """A net's blobs, parameters and stages. `lender` has weights that it is to share."""

    def __init__(
        self,
        wiring: Wiring,
        backend: Backend,
        keep: Collection[str] | None,
        training: bool,
        lender: StoredParameters | None,
    ) -> None:
        self.wiring, self.backend, self.parameters = wiring, backend, StoredParameters(backend)
        self.all_layers = range(len(wiring.layers))
        self.moment = (0, 0)  # (iteration, passes made in it): what makes one pass's random draws differ from another's
        self.forward_hooks, self.backward_hooks = Hooks([], []), Hooks([], [])

        weights = {
            name: w for wired in wiring.layers for name, w in zip(wired.tops, wired.loss_weights, strict=True) if w
        }
        self.has_loss = bool(weights)
        self.blobs: dict[str, Blob] = {}
        for name in wiring.blobs:
            values = self._values_of(name, lean=keep is not None)
            self.blobs[name] = Blob(name, values, Tensor(backend, (), weights.get(name, 0)))
        self.listed = list_layers(wiring)
        bottoms = [listed.bottoms for listed in self.listed if listed.layers]
        spans = list(itertools.starmap(range, itertools.pairwise([0, *wiring.stage_stops])))
        crossing = itertools.chain.from_iterable(map(wiring.entering, spans))
        stored = {*(keep or ()), *wiring.outputs, *crossing}
        if keep is not None:
            for name in keep:
                require(
                    name in self.blobs, f"cannot keep {name!r}: the net has no such blob{suggestion(name, self.blobs)}"
                )
            for name in self.blobs.keys() - stored:
                self.blobs[name].kept = False

        learns = training or wiring.force_backward
        self.stages: list[Stage] = [
            HostStage(wiring, self.parameters, span.start, self.blobs, bottoms[span.start])
            if self._on_host(span.start)
            else Segment(wiring, self.parameters, span, self.blobs, stored, keep is not None, learns)
            for span in spans
        ]
        self.parameters.allocate(training, lender)
        if learns:
            self.parameters.allocate_gradients()
        self.has_backward = keep is None or learns
        self.flow = Flow(wiring, self.parameters) if self.has_backward else None
        for stage in self.stages:
            stage.flow = self.flow
            if isinstance(stage, Segment):
                stage.hidden.flow = self.flow
        self._sources = [(i, wired) for i, wired in enumerate(wiring.layers) if wired.tops and not wired.bottoms]

    def forward(self, layers: range, backward_follows: bool = False) -> Report:
        """Run these layers forward. If a whole `backward_follows` at once, the two need not store every blob.

        Parameters that Python holds must be synchronised around this, and around `backward`.
        """
        moment, checks = self.moment, list[Check]()
        self.moment = moment[0], moment[1] + 1
        if self.wiring.staged:
            self.backend.upload(self.parameters.loss_array, 0)
        last = self.stages[-1] if backward_follows and not any(self.backward_hooks) else None
        if layers and (only := self._only_segment(self.forward_hooks)):
            checks += only.forward(layers, moment, only is last)
        else:

            def run(stage: Stage, piece: range) -> None:
                if isinstance(stage, HostStage):
                    stage.forward()
                else:
                    checks.extend(stage.forward(piece, moment, stage is last))

            self._run(layers, self._pieces(layers, self.forward_hooks), self.forward_hooks, run)
        batches = [
            GivenBatch(wired.layer.name_sample, next(iter(self.blobs[wired.tops[0]].values.shape), 1))
            for index, wired in self._sources
            if wired.layer.name_sample and index in layers
        ]
        return Report(self.backend, self.parameters.loss_array, checks, batches)

    def backward(self, layers: range, accumulate: bool, bind: Bind | None = None) -> None:
        """Run these layers backward. Unless `accumulate`, the parameters' gradients start from zero.

        `bind` takes the place of the backend's, unless there are hooks, which may read and write any gradient.
        """
        require(self.flow, "a TEST net that is built with `keep` has no backward pass")
        assert self.flow
        self.parameters.allocate_gradients()
        if layers and (only := self._only_segment(self.backward_hooks)):
            only.backward(layers, accumulate, None, bind)
            return
        pieces, current = self._pieces(layers, self.backward_hooks), None
        if self.wiring.staged:
            current = set(self.flow.reached(layers.stop) if layers else ())
        if not accumulate and (self.wiring.staged or len(pieces) > 1):
            self.parameters.clear_gradients()
            accumulate = True

        def run(stage: Stage, piece: range) -> None:
            if isinstance(stage, Segment) and not any(self.backward_hooks):
                stage.backward(piece, accumulate, current, bind)
            else:
                stage.backward(piece, accumulate, current)

        self._run(layers, pieces[::-1], self.backward_hooks, run)

    def reshape(self) -> None:
        for stage in self.stages:
            stage.reshape()

    def may_overwrite_inputs(self) -> bool:
        """Whether a whole forward pass's inputs can go straight into storage. If so, this gets ready for that."""
        if only := self._only_segment(self.forward_hooks):
            only.hidden.protect_diffs()
        return bool(only)

    def wired(self, layers: range) -> Sequence[Wired] | None:
        """These layers, as `StoredParameters.enter` takes them."""
        return None if layers == self.all_layers else self.wiring.layers[layers.start : layers.stop]

    def programs(self) -> list[Program]:
        return [stage.program() for stage in self.stages if isinstance(stage, Segment)]

    def first_not_finite(self) -> str | None:
        """The place of the first layer whose output in the last pass has a NaN or an infinity."""
        return next(filter(None, (stage.first_not_finite() for stage in self.stages)), None)

    def _values_of(self, name: str, lean: bool) -> Tensor:
        """A new tensor of the kind that the blob needs."""
        first, *later = self.wiring.blobs[name]
        wired = self.wiring.layers[first]
        if later and not wired.bottoms and not self._on_host(first):
            return Overwritten(self.backend, ())
        if wired.layer.shares_values and not (later or lean) and self.wiring.blobs[wired.bottoms[0]][-1] < first:
            return Alias(self.blobs[wired.bottoms[0]].values)
        return Tensor(self.backend, ())

    def _only_segment(self, hooks: Hooks) -> Segment | None:
        """The one stage, if no Python runs in the midst of a pass."""
        only = self.stages[0]
        return only if isinstance(only, Segment) and not (self.wiring.staged or hooks.before or hooks.after) else None

    def _on_host(self, layer: int) -> bool:
        return isinstance(self.wiring.layers[layer].layer, HostLayer)

    def _pieces(self, layers: range, hooks: Hooks) -> list[tuple[Stage, range]]:
        pieces: list[tuple[Stage, range]] = []
        first, last = (bisect.bisect(self.wiring.stage_stops, index) for index in (layers.start, layers.stop - 1))
        for stage in self.stages[first : last + 1] if layers else ():
            shared = range(max(layers.start, stage.layers.start), min(layers.stop, stage.layers.stop))
            if any(hooks):
                if isinstance(stage, Segment):
                    stage.unfuse()
                pieces += ((stage, range(index, index + 1)) for index in shared)
            else:
                pieces.append((stage, shared))
        return pieces

    def _run(
        self, layers: range, pieces: list[tuple[Stage, range]], hooks: Hooks, run: Callable[[Stage, range], None]
    ) -> None:
        """Where Python runs in the midst of a pass, the parameters are its own but while a segment uses them."""
        parameters = self.parameters
        parameters.leave(self.wired(layers))
        try:
            for stage, piece in pieces:
                for hook in hooks.before:
                    hook(piece.start)
                used = self.wired(piece) if isinstance(stage, Segment) else ()
                parameters.enter(used)
                run(stage, piece)
                parameters.leave(used)
                for hook in hooks.after:
                    hook(piece.start)
        finally:
            parameters.enter(self.wired(layers))
