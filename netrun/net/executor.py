"""Runs a net's passes over its stages: planned segments, and the host layers between them."""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from netrun.backends import Backend
from netrun.errors import require, suggestion
from netrun.layer_types.host import HostLayer
from netrun.net.blob import Blob
from netrun.net.flow import Flow
from netrun.net.host_stage import HostStage
from netrun.net.parameters import Parameters
from netrun.net.program import Bind, Program
from netrun.net.report import Report
from netrun.net.segment import Segment
from netrun.net.tensor import Tensor
from netrun.net.wiring import Wiring

Stage = Segment | HostStage


class Hooks(NamedTuple):
    """Called with each layer's index. While there are any, a pass runs one layer at a time."""

    before: list[Callable[[int], None]]
    after: list[Callable[[int], None]]


class Reduction:
    """What scripts give as a hook to have gradients summed over the ranks. The solver does that without hooks."""


class Executor:
    def __init__(self, wiring: Wiring, backend: Backend, keep: Collection[str] | None, training: bool) -> None:
        self.wiring, self.backend, self.parameters = wiring, backend, Parameters(backend)
        self.all_layers = range(len(wiring.layers))
        self.moment = (0, 0)  # (iteration, passes made in it): what makes one pass's random draws differ from another's
        self.forward_hooks, self.backward_hooks = Hooks([], []), Hooks([], [])

        weights = {
            name: w for wired in wiring.layers for name, w in zip(wired.tops, wired.loss_weights, strict=True) if w
        }
        self.has_loss = bool(weights)
        self.blobs = {
            name: Blob(name, Tensor(backend, ()), Tensor(backend, (), weights.get(name, 0))) for name in wiring.blobs
        }
        spans = list(itertools.starmap(range, itertools.pairwise([0, *wiring.stage_stops])))
        if keep is not None:
            for name in keep:
                require(
                    name in self.blobs, f"cannot keep {name!r}: the net has no such blob{suggestion(name, self.blobs)}"
                )
            crossing = itertools.chain.from_iterable(map(wiring.entering, spans))
            for name in self.blobs.keys() - {*keep, *wiring.outputs, *crossing}:
                self.blobs[name].kept = False

        self.stages: list[Stage] = [
            HostStage(wiring, self.parameters, span.start, self.blobs)
            if isinstance(wiring.layers[span.start].layer, HostLayer)
            else Segment(wiring, self.parameters, span, self.blobs, lean=keep is not None)
            for span in spans
        ]
        self.parameters.allocate()
        self.has_backward = keep is None or training or wiring.force_backward
        self.flow = Flow(wiring, self.parameters) if self.has_backward else None
        for stage in self.stages:
            stage.flow = self.flow

    def forward(self, layers: range) -> Report:
        """Parameters that Python holds must be synchronised around this, and around `backward`."""
        moment, checks = self.moment, []
        self.moment = moment[0], moment[1] + 1
        if self.wiring.staged:
            self.backend.upload(self.parameters.loss_array, 0)
        for stage, piece in self._pieces(layers, self.forward_hooks):
            self._call(self.forward_hooks.before, piece)
            checks += stage.forward(piece, moment)
            self._call(self.forward_hooks.after, piece)
        return Report(self.backend, self.parameters.loss_array, checks)

    def backward(self, layers: range, accumulate: bool, bind: Bind | None = None) -> None:
        """Unless `accumulate`, the parameters' gradients start from zero.

        `bind` takes the place of the backend's, unless there are hooks, which may read and write any gradient.
        """
        require(self.has_backward, "a TEST net that is built with `keep` has no backward pass")
        pieces, current = self._pieces(layers, self.backward_hooks), None
        if self.wiring.staged:
            current = set(self.wiring.outputs if layers.stop == self.all_layers.stop else self.blobs)
        if not accumulate and (self.wiring.staged or len(pieces) > 1):
            self.parameters.clear_gradients()
            accumulate = True
        for stage, piece in reversed(pieces):
            self._call(self.backward_hooks.before, piece)
            if isinstance(stage, Segment) and not any(self.backward_hooks):
                stage.backward(piece, accumulate, current, bind)
            else:
                stage.backward(piece, accumulate, current)
            self._call(self.backward_hooks.after, piece)

    def reshape(self) -> None:
        for stage in self.stages:
            stage.reshape(stage.layers)

    def replan(self) -> None:
        for stage in self.stages:
            stage.replan()

    def programs(self) -> list[Program]:
        return [stage.program() for stage in self.stages if isinstance(stage, Segment)]

    def first_not_finite(self) -> str | None:
        """The place of the first layer whose output in the last pass has a NaN or an infinity."""
        return next(filter(None, (stage.first_not_finite() for stage in self.stages)), None)

    def _pieces(self, layers: range, hooks: Hooks) -> list[tuple[Stage, range]]:
        pieces: list[tuple[Stage, range]] = []
        for stage in self.stages:
            shared = range(max(layers.start, stage.layers.start), min(layers.stop, stage.layers.stop))
            if hooks.before or hooks.after:
                if isinstance(stage, Segment):
                    stage.program(stage.layers)
                pieces += ((stage, range(index, index + 1)) for index in shared)
            elif shared:
                pieces.append((stage, shared))
        return pieces

    def _call(self, hooks: list[Callable[[int], None]], piece: range) -> None:
        for hook in hooks:
            self.parameters.leave()
            hook(piece.start)
            self.parameters.enter()
