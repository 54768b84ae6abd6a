"""What `copy.deepcopy` and `pickle` carry of a net: enough to build it anew, and all that has changed in it since."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends import Backend
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.schema import Message
from netrun.layer_types import Context, LayerType
from netrun.layer_types.on_host.python import Layer, Python
from netrun.net.callbacks import Hook
from netrun.net.core import Core, Recipe
from netrun.net.definition.wiring import Maker, NetChoice
from netrun.net.runtime.blob import Blob
from netrun.net.runtime.host_stage import HostStage
from netrun.net.runtime.planned_stage import Segment
from netrun.plan.graph import Shape, Value


def backend_maker(backend: Any) -> Callable[[], Backend]:
    """A call that can be pickled, and that makes a new backend like this one."""
    kind: Callable[..., Backend] = type(backend)
    if backend.xp is not np:
        return functools.partial(kind, backend.device.number, backend.precision, backend.options)
    if hasattr(backend, "threads"):
        return functools.partial(kind, backend.threads, backend.precision)
    return functools.partial(kind, backend.real)


class Blueprint(NamedTuple):
    """A net's recipe, in a form that can be pickled."""

    message: bytes
    path: Path
    lines: dict[int, int]
    state: tuple[int, int, Sequence[str], Collection[str] | None, int]  # phase, level, stages, keep and seed
    backend: Callable[[], Backend]
    make: Maker
    classes: Mapping[bytes, type[Layer]]  # those of the Python layers, by their python_param

    @classmethod
    def of(cls, core: Core) -> "Blueprint":
        (definition, phase, level, stages), keep, seed, backend, make = core.recipe
        classes = {layer.param.SerializeToString(): type(layer.instance) for layer in core.wiring.of_type(Python)}
        message, state = definition.message.SerializeToString(), (phase, level, stages, keep, seed)
        return cls(message, definition.path, definition.lines, state, backend_maker(backend), make, classes)

    def build(self) -> Core:
        """A net whose weights are still to be filled."""
        definition = NetDefinition(schema.NetParameter.FromString(self.message), self.path, self.lines)
        choice, make = NetChoice(definition, *self.state[:3]), self._make_layer if self.classes else self.make
        core = Core(Recipe(choice, *self.state[3:], self.backend(), make))
        core.recipe = core.recipe._replace(make=self.make)
        return core

    def _make_layer(self, definition: Message, context: Context) -> LayerType:
        layer = self.make(definition, context)
        if isinstance(layer, Python):
            layer.kind = self.classes[layer.param.SerializeToString()]
        return layer


@dataclass
class Contents:
    """What has changed in a net since it was built. It refers to the net's own objects until it is copied or pickled.

    A Blob's copy belongs to no net. `put_into` makes it another name for the new net's, so that references to it hold.
    """

    blobs: dict[str, Blob]
    weights: list[list[Blob]]  # by layer
    filled: list[bool]  # by parameter
    states: dict[tuple[int, int, Shape], NDArray[Any]]
    moment: tuple[int, int]
    layers: list[tuple[int, Any]]  # each one's seed and progress
    stages: list[Any]  # what each keeps of the last forward pass
    callbacks: dict[tuple[bool, bool], list[Hook]]

    @classmethod
    def of(cls, core: Core) -> "Contents":
        executor, parameters, wiring = core.executor, core.parameters, core.wiring
        return cls(
            {name: blob for name, blob in core.blobs.items() if blob.name == name and blob.kept},
            [list(parameters.blobs(wired)) for wired in wiring.layers],
            [parameter.filled for parameter in parameters.owned],
            {key: parameters.backend.read(array) for key, array in parameters.states.items()},
            executor.moment,
            [(wired.layer.context.seed, wired.layer.progress()) for wired in wiring.layers],
            [stage.fed if isinstance(stage, Segment) else stage.saved for stage in executor.stages],
            core.callbacks.added,
        )

    def put_into(self, core: Core) -> None:
        """Call this once, on a copy, with a new net of the same definition."""
        executor, parameters, wiring = core.executor, core.parameters, core.wiring
        executor.moment = self.moment
        for wired, (seed, progress) in zip(wiring.layers, self.layers, strict=True):
            wired.layer.reseed(seed)
            wired.layer.resume(progress)
        for (layer_index, slot, shape), values in self.states.items():
            parameters.backend.write(parameters.state((layer_index, slot), Value(shape)), values)
        self._put_weights(core)
        for name, copy in self.blobs.items():
            blob = core.blobs[name]
            blob.values.take(copy.values)
            blob.gradient.take(copy.gradient)
            copy.attach(blob.values, blob.gradient)
            copy.keeper = blob.keeper
        for stage, kept in zip(executor.stages, self.stages, strict=True):
            if isinstance(stage, HostStage):
                stage.saved = kept
            else:
                stage.resume(kept)
        for (backward, after), callbacks in self.callbacks.items():
            for callback in callbacks:
                core.callbacks.add(callback, backward, after)

    def _put_weights(self, core: Core) -> None:
        parameters, placed = core.parameters, dict[Blob, Blob]()
        for wired, copies in zip(core.wiring.layers, self.weights, strict=True):
            blobs = parameters.blobs(wired)
            blobs[len(copies) :] = []
            blobs += copies[len(blobs) :]
            for slot, (blob, copy) in enumerate(zip(blobs, copies, strict=True)):
                if copy in placed:  # a script gave two layers one blob
                    blobs[slot] = placed[copy]
                elif blob is not copy:
                    blob.reshape(*copy.shape)
                    for diff in False, True:
                        blob.tensor(diff).write(copy.read(diff).reshape(blob.tensor(diff).shape))
                    copy.attach(blob.values, blob.gradient)
                    placed[copy] = blob
        for parameter, filled in zip(parameters.owned, self.filled, strict=True):
            parameter.filled = filled
