"""What a type of layer is, and what it may ask of the net that it is in."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.data.batches import Share
from netrun.errors import DefinitionError, require, shape_text
from netrun.formats import schema
from netrun.formats.definitions.unknown_names import LAYER_TYPES, Unknown
from netrun.formats.schema import Message
from netrun.plan import ops
from netrun.plan.graph import REAL, Op, Shape, Value

ANY = 1 << 30  # no upper limit on a count of bottoms or tops


class Builder(Protocol):
    """Collects what a layer emits."""

    def emit(self, op: Op, inputs: Sequence[Value | None], *outputs: Value) -> None:
        """Add a node."""

    def apply(self, op: Op, *inputs: Value | None, shape: Shape | None = None) -> Value:
        """Add a node with one output, shaped like the first input unless `shape` is given."""

    def parameter(self, shape: Shape, filler: Message | None = None, learned: bool = True) -> Value:
        """The layer's next blob. Without a filler it starts as zeros."""

    def input(self, top: int, shape: Shape, default: float = 0) -> Value:
        """A top that the user may fill and reshape."""

    def feed(self, shape: Shape, dtype: str = REAL) -> Value:
        """A value that takes the layer's next array from `feed`, before every pass."""

    def state(self, shape: Shape) -> Value:
        """Keeps its values from pass to pass. It starts as zeros, and each shape has its own."""

    def constant(self, values: NDArray[Any]) -> Value: ...


@dataclass(frozen=True)
class Context:
    path: Path  # of the file that defines the net
    phase: int
    seed: int  # the layer's own


class LayerType:
    """A subclass is registered under its name. It executes nothing: it emits ops, anew for each set of shapes."""

    bottoms: ClassVar[tuple[int, int]] = (1, 1)  # fewest and most
    tops: ClassVar[tuple[int, int]] = (1, 1)
    options: ClassVar[tuple[str, ...]] = ()  # the fields of its definition that it reads; `self.param` is the first
    is_loss: ClassVar[bool] = False  # its first top has a weight of 1 by default, and needs no name
    shares_values: ClassVar[bool] = False  # its tops are its bottom's memory, so that an edit of one shows in all

    name_sample: Callable[[int], str] | None = None  # where a sample of the batch just fed came from
    share = Share()  # this rank's part of the batch

    types: ClassVar[dict[str, type["LayerType"]]] = LAYER_TYPES

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            LayerType.types[cls.__name__] = cls

    def __init__(self, definition: Message, context: Context) -> None:
        self.definition, self.context = definition, context
        self.name, self.type = definition.name, definition.type
        self.param: Message = getattr(definition, self.options[0]) if self.options else None
        self.training = context.phase == schema.TRAIN
        _check_count("bottom", len(definition.bottom), *self.bottoms)
        _check_count("top", len(definition.top) or self.is_loss, *self.tops)
        self.setup()

    def setup(self) -> None:
        """Check the options, and open what they name."""

    def emit(self, net: Builder, /, *bottoms: Any) -> Value | Sequence[Value]:
        """Check the bottoms' shapes and return the tops. Any beyond those that the layer names are dropped."""
        raise NotImplementedError

    def upcoming(self) -> Hashable:
        """Whatever, other than its bottoms, decides the shapes that the layer would emit now."""
        return None

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        """An array for each value that `emit` asked to have fed. `moment` is different for each pass."""
        raise NotImplementedError

    def reseed(self, seed: int) -> None:
        self.context = Context(self.context.path, self.context.phase, seed)

    def progress(self) -> Any:
        """What its passes have changed in it, such as its place in its data, in a form that can be pickled."""
        return None

    def resume(self, progress: Any) -> None:
        """Go on from the `progress` of the layer that this one is a copy of."""


def make_layer(definition: Message, context: Context) -> LayerType:
    kind = definition.type
    if kind in LayerType.types:
        return LayerType.types[kind](definition, context)
    raise DefinitionError(str(Unknown(None, kind)))


def _check_count(what: str, count: int, fewest: int, most: int) -> None:
    expected = str(fewest) if fewest == most else f"at least {fewest}" if most == ANY else f"{fewest} to {most}"
    require(fewest <= count <= most, f"the number of {what}s must be {expected}, not {count}")


def axis_of(value: Value, axis: int) -> int:
    """The axis, counted from the front."""
    axes = len(value.shape)
    require(-axes <= axis < axes, f"axis {axis} does not exist in a bottom of shape {shape_text(value.shape)}")
    return axis % axes


def require_axes(value: Value, count: int) -> None:
    require(len(value.shape) == count, f"the bottom must have {count} axes, but its shape is {shape_text(value.shape)}")


def reshaped(net: Builder, value: Value, shape: Shape) -> Value:
    return value if value.shape == shape else net.apply(ops.Copy(), value, shape=shape)


class Drawing(LayerType, abstract=True):
    """A layer whose op is fed a key for each sample's random draws."""

    def keys(self, net: Builder, x: Value) -> Value:
        return net.feed(x.shape[:1] or (1,), "uint32")

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        key = np.uint32(randomness.derive(self.context.seed, *moment) % 2**32)
        samples = self.share.before(values[0].size) + np.arange(values[0].size, dtype=np.uint32)
        return [randomness.draw(key, samples)] * len(values)
