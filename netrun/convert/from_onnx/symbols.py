"""Array operations, named as NumPy names them, that write themselves down as Caffe's layers."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.convert.targets.vocabulary import Names
from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.weights.blobs import StoredArray
from netrun.plan.graph import Shape

FEW_SLICES, MOST_SLICES = 32, 4096  # tops of one Slice layer

_FIELDS = {field.name.replace("_", ""): field.name for field in schema.LayerParameter().DESCRIPTOR.fields}
_FIELDS |= {"lstmparam": "recurrent_param", "deconvolutionparam": "convolution_param", "normalizeparam": "norm_param"}
_FILLERS = {"Convolution": "msra", "Deconvolution": "msra", "InnerProduct": "xavier", "Embed": "xavier"}


class NetWriter:
    """A net and its weights, to which layers are being added."""

    def __init__(self, name: str, taken: Iterable[str], forks: bool) -> None:
        self.net, self.names, self._forks = schema.NetParameter(name=name or None), Names(taken), forks
        self.weights: dict[str, list[StoredArray]] = {}
        self.places: dict[str, str] = {}  # what each layer stands for, by its name
        self.missed: list[str] = []  # the forks' types that would have served
        self.start("", "")

    def start(self, name: str, place: str) -> None:
        """Gives the next layer this name, and those after it names that start with it."""
        self._name, self._place, self._first = name, place, True

    def allows(self, kind: str) -> bool:
        """Whether a fork's type of layer may be written."""
        self.missed += [kind] * (not self._forks)
        return self._forks

    def add(
        self,
        kind: str,
        bottoms: Iterable["SymbolicBlob"],
        shapes: Sequence[Shape],
        blobs: Sequence[NDArray[Any]] = (),
        frozen: bool = False,
        **options: Any,
    ) -> list["SymbolicBlob"]:
        """Adds a layer, and returns its tops, which have these shapes."""
        for shape in shapes:
            require(0 < math.prod(shape) < 2**31, f"it needs a blob of {shape_text(shape)}, which Caffe cannot hold")
        name = self.names.new(self._name if self._first else f"{self._name}_{kind.lower()}")
        tops, self._first = [name, *(self.names.new(f"{name}_{slot}") for slot in range(1, len(shapes)))], False
        if kind in _FILLERS and not frozen:  # for a layer that the user renames, to train it afresh
            options["weight_filler"] = {"type": _FILLERS[kind]}
        options = {field: value for field, value in options.items() if value is not None}
        given = {_FIELDS[f"{kind.lower()}param"]: options} if options else {}
        rates = [{"lr_mult": 0, "decay_mult": 0}] * len(blobs) * frozen
        self.net.layer.add(name=name, type=kind, bottom=[x.name for x in bottoms], top=tops, param=rates, **given)
        self.places[name] = self._place
        if blobs:
            self.weights[name] = [StoredArray(np.asarray(blob, np.float32), False) for blob in blobs]
        return [SymbolicBlob(self, top, tuple(map(int, shape))) for top, shape in zip(tops, shapes, strict=True)]

    def symbol(self, x: "SymbolicBlob | ArrayLike") -> "SymbolicBlob":
        """Returns a symbol as it is, and a constant as the top of a layer that holds it."""
        if isinstance(x, SymbolicBlob):
            return x
        values = np.asarray(x)
        return self.add("Parameter", [], [values.shape], [values], frozen=True, shape={"dim": values.shape})[0]


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Returns the shape with these sizes in place of one axis."""
    return *shape[:axis], *sizes, *shape[axis + 1 :]


def _matching(a: Shape, b: Shape) -> int:
    """Returns how many of their first sizes two shapes share."""
    return next((axis for axis, (m, n) in enumerate(zip(a, b, strict=False)) if m != n), min(len(a), len(b)))


def concatenate(parts: Sequence["SymbolicBlob"], axis: int) -> "SymbolicBlob":
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0].apply("Concat", *parts[1:], shape=shape, axis=axis) if parts[1:] else parts[0]


def eltwise(operation: str, parts: Sequence["SymbolicBlob"]) -> "SymbolicBlob":
    """Returns the SUM, PROD or MAX of symbols of one shape."""
    return parts[0].apply("Eltwise", *parts[1:], operation=operation) if parts[1:] else parts[0]


@dataclass(frozen=True, eq=False)
class SymbolicBlob:
    """A blob of the net being written. Its methods name as few sizes as they can, so that the others stay free."""

    writer: NetWriter
    name: str
    shape: Shape
    reshaped_from: "SymbolicBlob | None" = None

    __array_ufunc__ = None  # so that an array on the left leaves the operator to this class

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def apply(self, kind: str, *others: "SymbolicBlob", shape: Shape | None = None, **options: Any) -> "SymbolicBlob":
        """Returns the top of a new layer that reads this blob. By default it has this one's shape."""
        return self.writer.add(kind, [self, *others], [self.shape if shape is None else shape], **options)[0]

    def power(self, power: float = 1, scale: float = 1, shift: float = 0) -> "SymbolicBlob":
        """Returns (scale * x + shift) ** power."""
        given = {"scale": (scale, 1), "shift": (shift, 0), "power": (power, 1)}
        options: dict[str, Any] = {name: float(value) for name, (value, default) in given.items() if value != default}
        return self.apply("Power", **options) if options else self

    def filled(self, value: float) -> "SymbolicBlob":
        """Returns a constant of this blob's shape, whatever that becomes."""
        finite = self if math.isfinite(value) else self.apply("Threshold")  # as it may have been filled before
        return finite.power(scale=0, shift=value)

    def __neg__(self) -> "SymbolicBlob":
        return self.power(scale=-1)

    def __abs__(self) -> "SymbolicBlob":
        return self.apply("AbsVal")

    def __pow__(self, power: float) -> "SymbolicBlob":
        return self.power(power)

    def __add__(self, other: Any) -> "SymbolicBlob":
        return self._combined(other, adding=True)

    def __mul__(self, other: Any) -> "SymbolicBlob":
        return self._combined(other, adding=False)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "SymbolicBlob":
        if isinstance(other, SymbolicBlob) and other.shape == self.shape:
            return self.apply("Eltwise", other, coeff=[1, -1])
        return self + other * -1

    def __rsub__(self, other: Any) -> "SymbolicBlob":
        return self.power(scale=-1, shift=other) if np.ndim(other) == 0 else -self + other

    def __truediv__(self, other: Any) -> "SymbolicBlob":
        return self * (1 / other)

    def __rtruediv__(self, other: Any) -> "SymbolicBlob":
        return self**-1 * other

    def _combined(self, other: Any, adding: bool) -> "SymbolicBlob":
        """Returns the sum or the product, with broadcasting. Only the model's own constants, the float32s, learn."""
        varies = isinstance(other, SymbolicBlob)
        other = other if varies else np.asarray(other)
        if varies and other.shape == self.shape:
            return self.apply("Eltwise", other, operation=None if adding else "PROD")
        x, other = (other, self) if varies and (other.size, other.ndim) > (self.size, self.ndim) else (self, other)
        x = x.expand(np.broadcast_shapes(x.shape, other.shape))
        if not varies and other.size == 1:
            return x.power(shift=other.item()) if adding else x.power(scale=other.item())
        # Bias and Scale take an operand that matches one run of axes. With a batch of 1, each sample still has its own.
        padded, batched = (1,) * (x.ndim - other.ndim) + other.shape, varies and other.ndim == x.ndim
        axes = [axis for axis, size in enumerate(padded) if size > 1 or (batched and not axis and x.shape[0] == 1)]
        start, stop = (axes[0], axes[-1] + 1) if axes else (0, 0)
        kind, operand = "Bias" if adding else "Scale", other.reshape(padded[start:stop])
        if varies:
            return x.apply(kind, operand.expand(x.shape[start:stop]), axis=start)
        preprocessing = not any(layer.type in _FILLERS for layer in x.writer.net.layer)
        blobs, frozen = [np.broadcast_to(operand, x.shape[start:stop])], preprocessing or other.dtype != np.float32
        return x.apply(kind, blobs=blobs, frozen=frozen, axis=start, num_axes=stop - start)

    def reshape(self, asked: Sequence[int]) -> "SymbolicBlob":
        """Returns the values in another shape, where a size of -1 stays free, as do those that match at the ends."""
        shape = tuple(self.size // -math.prod(asked) if size < 0 else size for size in asked)
        for known in self, self.reshaped_from:
            if known and known.shape == shape:
                return known
        start = _matching(self.shape, shape)
        kept = _matching(self.shape[start:][::-1], shape[start:][::-1])
        start -= 0 < start == len(shape) - kept  # axes of size 1 that go are joined to the one before them
        old, new = self.ndim - kept - start, list(asked[start : len(shape) - kept])
        if len(new) == 1 < old:
            y = self.apply("Flatten", shape=shape, axis=None if start == 1 else start, end_axis=~kept if kept else None)
            return replace(y, reshaped_from=self)
        if new and old and not start and -1 not in new:
            new[0] = -1  # the batch
        options: dict[str, Any] = {"shape": {"dim": new}, "axis": start, "num_axes": old}
        options = options if kept else {"shape": {"dim": [0] * start + new}}
        return replace(self.writer.add("Reshape", [self], [shape], **options)[0], reshaped_from=self)

    def tile(self, counts: Iterable[int]) -> "SymbolicBlob":
        x = self
        for axis, count in enumerate(counts):
            if count != 1:
                x = x.apply("Tile", shape=resized(x.shape, axis, x.shape[axis] * count), axis=axis, tiles=count)
        return x

    def expand(self, shape: Shape) -> "SymbolicBlob":
        x = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        return x.tile(size // own for size, own in zip(shape, x.shape, strict=True))

    def split(self, points: Sequence[int], axis: int) -> list["SymbolicBlob"]:
        require(len(points) < MOST_SLICES, f"Caffe 1.0 would have to cut axis {axis} into {len(points) + 1} pieces")
        shapes = [resized(self.shape, axis, b - a) for a, b in itertools.pairwise([0, *points, self.shape[axis]])]
        return self.writer.add("Slice", [self], shapes, axis=axis, slice_point=points) if points else [self]

    def take(self, indices: ArrayLike, axis: int) -> "SymbolicBlob":
        """Returns the values at these places along an axis: its runs are cut out and joined."""
        size = self.shape[axis]
        places = np.ravel(indices) % size
        steps, first = np.diff(places), int(places[0])
        if self.ndim == 4 and axis > 1 and len(set(steps)) == 1 and max(first, 1) < steps[0]:
            return self._every(int(steps[0]), first, axis).take(range(len(places)), axis)
        runs = [(int(run[0]), int(run[-1]) + 1) for run in np.split(places, np.flatnonzero(steps != 1) + 1)]
        if self.ndim == 1 and len(runs) > FEW_SLICES and size <= 2**24:  # the places are stored as float32
            return self.apply("BatchReindex", self.writer.symbol(places), shape=places.shape)
        edges = sorted({0, size}.union(*runs))
        pieces, number = self.split(edges[1:-1], axis), {edge: index for index, edge in enumerate(edges)}
        return concatenate([piece for start, stop in runs for piece in pieces[number[start] : number[stop]]], axis)

    def _every(self, step: int, first: int, axis: int) -> "SymbolicBlob":
        """Returns every so many of an image's rows or columns, picked by a filter for each channel."""
        kernel, stride = (resized((1, 1), axis - 2, size) for size in (first + 1, step))
        filters = np.zeros((self.shape[1], 1, *kernel))
        filters[..., -1, -1] = 1
        shape = resized(self.shape, axis, len(range(first, self.shape[axis], step)))
        return self.convolve("Convolution", [filters], shape, self.shape[1], frozen=True, stride=stride)

    def convolve(
        self, kind: str, blobs: Sequence[NDArray[Any]], shape: Shape, groups: int, frozen: bool, **sizes: Sequence[int]
    ) -> "SymbolicBlob":
        """Returns the top of a Convolution or Deconvolution. `sizes` are its stride, pad and dilation."""
        options = window_options(kernel_size=blobs[0].shape[2:], **sizes)
        options |= {"num_output": shape[1], "group": groups if groups > 1 else None}
        options["bias_term"] = None if blobs[1:] else False
        return self.apply(kind, shape=shape, blobs=blobs, frozen=frozen, **options)

    def mix(
        self, matrix: NDArray[Any], axis: int, bias: NDArray[Any] | None = None, frozen: bool = True
    ) -> "SymbolicBlob":
        """Returns the product of a matrix, outputs x inputs, with each line of values along an axis."""
        behind, shape = (1,) * (self.ndim - axis - 1), resized(self.shape, axis, len(matrix))
        blobs = [matrix.reshape(matrix.shape + behind), *([] if bias is None else [bias])]
        options: dict[str, Any] = {"num_output": len(matrix), "bias_term": None if blobs[1:] else False}
        options |= {"axis": None if axis == 1 else axis, "kernel_size": [1] if behind else None}
        return self.apply(
            "Convolution" if behind else "InnerProduct", shape=shape, blobs=blobs, frozen=frozen, **options
        )

    def transpose(self, order: Sequence[int]) -> "SymbolicBlob":
        """Returns the values with their axes in this order. Caffe 1.0 moves one at a time, and as few as will do."""
        long = [axis for axis in order if self.shape[axis] > 1 or not axis]
        shape = tuple(self.shape[axis] for axis in order)
        if long == sorted(long):
            return self.reshape(shape)
        if self.writer.allows("Permute"):
            return self.apply("Permute", shape=shape, order=order)
        choices = (
            c for count in range(1, len(long)) for c in itertools.combinations(long, count) if list(c) == sorted(c)
        )
        stay = max(choices, key=lambda axes: (0 in axes, len(axes), sum(self.shape[axis] for axis in axes)))
        axis = next(axis for axis in long if axis not in stay)
        place = long[long.index(axis) - 1] + 1 if axis != long[0] else 0
        now = [*range(place), None, *range(place, self.ndim)]
        now = [axis if each is None else each for each in now if each != axis]
        return self._moved(axis, place).transpose([now.index(each) for each in order])

    def _moved(self, axis: int, place: int) -> "SymbolicBlob":
        """Returns the values with an axis put before the one at `place`: cut along the one, and joined at the other."""
        size, back = self.shape[axis], place <= axis
        others = resized(self.shape, axis)
        shape = (*others[: place - (not back)], size, *others[place - (not back) :])
        part = max(count for count in range(1, FEW_SLICES + 1) if size % count == 0)
        if 1 < part < size:  # a long axis goes as two short ones
            x = self.reshape(resized(self.shape, axis, size // part, part))
            moves = [(axis, place), (axis + 1, place + 1)][:: 1 if back else -1]
            return x._moved(*moves[0])._moved(*moves[1]).reshape(shape)
        x = self.reshape((*self.shape[:place], 1, *self.shape[place:]))
        return concatenate(x.split(range(1, size), axis + back), place).reshape(shape)

    def reduce(self, method: str, axes: Iterable[int]) -> "SymbolicBlob":
        """Returns the SUM, MEAN, MAX or PROD over some axes, which stay, with a size of 1."""
        axes = sorted(axes)
        if not axes:
            return self
        if self.ndim == 4 and axes[-2:] == [2, 3] and method in ("MEAN", "MAX"):
            pool, shape = "MAX" if method == "MAX" else "AVE", (*self.shape[:2], 1, 1)
            return self.apply("Pooling", shape=shape, pool=pool, global_pooling=True).reduce(method, axes[:-2])
        axis = axes[0]
        count, outer, inner = self.shape[axis], self.shape[:axis], self.shape[axis + 1 :]
        if method in ("SUM", "MEAN") and len(axes) > len(inner):
            return self.apply("Reduction", shape=outer, operation=method, axis=axis).reshape(outer + (1,) * len(axes))
        if method in ("SUM", "MEAN"):
            y = self.mix(np.full((1, count), 1 / count if method == "MEAN" else 1), axis)
        elif method == "PROD" or (self.ndim > 2 and count <= 256):  # which leaves an image's size free
            y = eltwise(method, self.split(range(1, count), axis))
        else:
            planes = (*(outer[:1] or (1,)), math.prod(outer[1:]), count, math.prod(inner))
            y = self.reshape(planes).apply(
                "Pooling", shape=resized(planes, 2, 1), pool="MAX", kernel_h=count, kernel_w=1
            )
            y = y.reshape((*outer, 1, *inner))
        return y.reduce(method, axes[1:])


def window_options(**sizes: Sequence[int]) -> dict[str, Any]:
    """Returns a window's sizes as options, in the form that most readers of prototxts know."""
    options: dict[str, Any] = {}
    for field, given in sizes.items():
        values, stem = [int(value) for value in given], field.removesuffix("_size")
        if len(set(values)) == 1:
            options[field] = None if values[0] == {"kernel_size": None, "pad": 0}.get(field, 1) else values[:1]
        elif len(values) == 2 and field != "dilation":
            options[f"{stem}_h"], options[f"{stem}_w"] = values
        else:
            options[field] = values
    return options
