"""What a type of layer is, and what it may ask of the net that it is in."""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.data.batches import Share
from netrun.errors import DefinitionError, NetrunError, require, shape_text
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
    """Where a layer stands: its net's file, its phase, and its own seed."""

    path: Path = Path()
    phase: int = schema.TEST
    seed: int = 0


class Role(enum.Enum):
    """What a layer is for in its net."""

    INPUT = enum.auto()  # the caller writes its tops, as in a deploy net
    DATA = enum.auto()  # it brings batches: from files, from arrays, or made up
    LOSS = enum.auto()  # it judges predictions, for training
    SCORE = enum.auto()  # it judges predictions, only to report
    COMPUTE = enum.auto()

    @property
    def brings_data(self) -> bool:
        return self in (Role.INPUT, Role.DATA)

    @property
    def judges(self) -> bool:
        return self in (Role.LOSS, Role.SCORE)


class LayerType:
    """A type of layer, registered under its class's name. It executes nothing: it emits ops for each set of shapes.

    Other code learns what a layer is from the facts below, and never from its type's name.
    """

    bottoms: ClassVar[tuple[int, int]] = (1, 1)  # fewest and most
    tops: ClassVar[tuple[int, int]] = (1, 1)
    options: ClassVar[tuple[str, ...]] = ()  # the fields of its definition that it reads; `self.param` is the first
    role = Role.COMPUTE
    shares_values: ClassVar[bool] = False  # its tops are its bottom's memory, so that an edit of one shows in all
    opaque: ClassVar[bool] = False  # only code that is not netrun's can tell its tops' shapes and its weights
    runs_user_code: ClassVar[bool] = False
    filled_by_caller: ClassVar[bool] = False  # it has no data until a program gives it some
    may_be_constant: ClassVar[bool] = False  # it is a net's data only if the net has no other
    writes_files: ClassVar[bool] = False
    discards: ClassVar[bool] = False  # it never looks at its bottoms' values
    learns_by_gradient: ClassVar[bool] = True  # else its weights' diffs follow a rule of its own
    gives_probabilities: ClassVar[bool] = False  # its top sums to 1 over the classes
    gives_boxes: ClassVar[bool] = False  # its first top has rows of (image, class, score, left, top, right, bottom)
    gives_verdicts: ClassVar[bool] = False  # its top has rows for `average_precisions`, and its mean means nothing
    gives_pixel_counts: ClassVar[bool] = False  # its second top has counts for `class_ious`
    proposes_regions: ClassVar[bool] = False  # its first top has rows of (image, left, top, right, bottom), in pixels

    problem: NetrunError | None = None  # what `describe_layer` found wrong with its definition
    name_sample: Callable[[int], str] | None = None  # where a sample of the batch just fed came from
    share = Share()  # this rank's part of the batch

    types: ClassVar[dict[str, type["LayerType"]]] = LAYER_TYPES

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            LayerType.types[cls.__name__] = cls

    def __init__(self, definition: Message, context: Context) -> None:
        self.definition, self.context = definition, context
        self.name, self.type, self.role = definition.name, definition.type, self.role_in(definition)
        self.param: Message = getattr(definition, self.options[0]) if self.options else None
        self.training = context.phase == schema.TRAIN

    @classmethod
    def class_for(cls, definition: Message) -> type["LayerType"]:
        """The class that runs a layer of this type, which is seldom another."""
        return cls

    @classmethod
    def role_in(cls, definition: Message) -> Role:
        return cls.role

    @property
    def is_loss(self) -> bool:
        """Whether its first top has a weight of 1 by default, and needs no name."""
        return type(self).role is Role.LOSS

    def check(self) -> None:
        """Raise an error if the definition is wrong. No file is read."""
        _check_count("bottom", len(self.definition.bottom), *self.bottoms)
        _check_count("top", len(self.definition.top) or self.is_loss, *self.tops)
        self.setup()

    def setup(self) -> None:
        """Check the options, without reading any file."""

    def open(self) -> None:
        """Read the files that the options name. Only a layer that is to run is opened, perhaps more than once."""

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


class Opaque(LayerType, abstract=True):
    """A layer whose code netrun cannot see, so that its role is read from its bottoms, its weight and its name."""

    bottoms = tops = (0, ANY)
    opaque = True

    @classmethod
    def class_name(cls, definition: Message) -> str:
        return definition.type

    @classmethod
    def role_in(cls, definition: Message) -> Role:
        name = cls.class_name(definition)
        if definition.top and not definition.bottom:
            return Role.DATA
        if "Loss" in name or any(definition.loss_weight):
            return Role.LOSS
        return Role.SCORE if "Accuracy" in name or "Evaluate" in name else Role.COMPUTE


class UnknownLayer(Opaque, abstract=True):
    """A stand-in for a layer of a type that netrun lacks, such as a fork's."""

    options = tuple(schema.LayerParameter.DESCRIPTOR.fields_by_name)

    def setup(self) -> None:
        raise DefinitionError(str(Unknown(None, self.type)))


def type_of(definition: Message) -> type[LayerType]:
    """The class of a layer, which has the facts that do not depend on its options."""
    return LayerType.types.get(definition.type, UnknownLayer).class_for(definition)


def role_of(definition: Message) -> Role:
    """The role of a layer of any type, without building it."""
    return type_of(definition).role_in(definition)


def describe_layer(definition: Message, context: Context) -> LayerType:
    """A layer to ask about, which has read no file. A fault in its definition is kept as its `problem`."""
    layer = type_of(definition)(definition, context)
    try:
        layer.check()
    except NetrunError as error:
        layer.problem = error
    return layer


def make_layer(definition: Message, context: Context) -> LayerType:
    """A layer whose options are checked."""
    layer = type_of(definition)(definition, context)
    layer.check()
    return layer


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
