"""The vocabulary in which each op's export is written, once, and which each format then spells its own way."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from netrun.convert.free_axes import Axis
from netrun.convert.model import Affine, Arrays, Top, Weight
from netrun.formats.weights.blobs import Floats
from netrun.plan import ops
from netrun.plan.graph import Shape

Runner = Callable[[Arrays], Mapping[Top, Floats]]  # what a written file gives for each of the source's tops


class ShapeNeeded(Exception):
    """A layer can be exported only if these axes have fixed sizes."""

    def __init__(self, axes: Iterable[Axis]) -> None:
        self.axes = set(axes)


@dataclass(frozen=True, eq=False)
class Term:
    """An array, or a size, in the net being written. Arithmetic on it is written too, and broadcasts as NumPy's."""

    target: Target
    text: str
    whole: bool = False  # it holds integers
    binding: int = 9  # how tightly the text holds together, where it is an expression
    # Only a rule's inputs have these: the declared shape, and the free axes that each size depends on.
    shape: Shape = ()
    depends: tuple[frozenset[Axis], ...] = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> Size:
        return self.target.size(self, axis % self.rank) if self.depends[axis] else self.shape[axis]

    def sizes(self, start: int = 0, stop: int | None = None) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)[start:stop]]

    def fix(self, start: int = 0, stop: int | None = None) -> Shape:
        """The sizes of these axes, at the price of the freedom of the inputs' axes that they depend on."""
        if any(self.depends[start:stop]):
            raise ShapeNeeded(itertools.chain(*self.depends[start:stop]))
        return self.shape[start:stop]

    def __add__(self, other: Operand) -> Term:
        return self if other == 0 else self.target.arithmetic("+", self, other)

    def __radd__(self, other: float) -> Term:
        return self + other

    def __sub__(self, other: Operand) -> Term:
        return self if other == 0 else self.target.arithmetic("-", self, other)

    def __rsub__(self, other: float) -> Term:
        return self.target.arithmetic("-", other, self)

    def __mul__(self, other: Operand) -> Term:
        return self if other == 1 else self.target.arithmetic("*", self, other)

    def __rmul__(self, other: float) -> Term:
        return self * other

    def __truediv__(self, other: Operand) -> Term:
        return self if other == 1 else self.target.arithmetic("/", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return self.target.arithmetic("/", other, self)

    def __floordiv__(self, other: Operand) -> Term:
        """Of sizes, which are not negative."""
        return self if other == 1 else self.target.arithmetic("//", self, other)

    def __rfloordiv__(self, other: int) -> Term:
        return self.target.arithmetic("//", other, self)

    def __pow__(self, other: float) -> Term:
        return self if other == 1 else self.target.arithmetic("**", self, other)

    def __matmul__(self, other: Term) -> Term:
        return self.target.arithmetic("@", self, other)


Size = int | Term
Operand = float | Term
Learned = Weight | Term  # stored, or computed by the net
Body = Callable[[Sequence[Term], Sequence[Term]], Sequence[Term]]  # from the state and one step's items, the next state


class PoolWindows(NamedTuple):
    """Windows that never leave the input and its padding, which `overhang` lengthens at the far end of each axis.

    An average counts `pad` as area, but not `overhang`.
    """

    kernel: Shape
    stride: Shape
    pad: Shape
    overhang: Shape


class Suppression(NamedTuple):
    background: int  # the class that is not reported, if it is one
    threshold: float  # that a score must exceed
    top_k: int | None  # the most boxes that each class may offer
    overlap: float
    keep_top_k: int | None  # the most that each image may keep
    across_classes: bool = False  # a box suppresses those of other classes too, and the rows go by score alone


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def new(self, wish: str) -> str:
        numbered: Iterator[str] = (f"{wish}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([wish], numbered) if name not in self._taken)
        self._taken.add(name)
        return name


class Target(ABC):
    """A net being written. `layer` names the source's layer that the calls belong to."""

    layer = ""

    @abstractmethod
    def begin(self, name: str, inputs: Mapping[str, Sequence[int | str]], outputs: Iterable[str]) -> dict[str, Term]:
        """The inputs. A size that is free has a name."""

    @abstractmethod
    def assign(self, tops: Mapping[Top, tuple[str, Term]]) -> list[Term]:
        """Give a layer's results their blobs' names."""

    @abstractmethod
    def finish(self, outputs: Mapping[str, tuple[Top, Term, Sequence[int | str | None]]]) -> None: ...

    @abstractmethod
    def beside(self, path: Path) -> list[Path]:
        """The other files that `write` makes."""

    @abstractmethod
    def write(self, path: Path) -> None:
        """Write the files. The target then no longer holds the weights."""

    @abstractmethod
    def opened(self, path: Path) -> AbstractContextManager[Runner]:
        """Load what was written, in the format's own runtime."""

    @abstractmethod
    def let(self, name: str, x: Term) -> Term:
        """For a term that is used more than once."""

    def weight(self, weight: Learned, role: str = "weight") -> Term:
        return weight if isinstance(weight, Term) else self._weight(weight, role)

    @abstractmethod
    def _weight(self, weight: Weight, role: str) -> Term: ...

    @abstractmethod
    def size(self, x: Term, axis: int) -> Term: ...

    @abstractmethod
    def real(self, x: Size) -> Operand:
        """Integers as floats."""

    @abstractmethod
    def arithmetic(self, symbol: str, a: Operand, b: Operand) -> Term: ...

    @abstractmethod
    def call(self, function: str, *arguments: Operand, **attributes: float | Sequence[int]) -> Term:
        """An ONNX operator that PyTorch has a plain equivalent of."""

    def softmax(self, x: Term, axis: int) -> Term:
        return self.call("Softmax", x, axis=axis)

    @abstractmethod
    def exceeds(self, x: Term, threshold: float) -> Term:
        """Ones and zeros."""

    @abstractmethod
    def reduce(self, function: str, x: Term, axes: Sequence[int], keep: bool = True) -> Term:
        """The "sum", "mean" or "max"."""

    @abstractmethod
    def largest(self, x: Term, axis: int, k: int) -> tuple[Term, Term]:
        """The places and the values. Among equals the later one is first."""

    @abstractmethod
    def zeros(self, shape: Sequence[Size], like: Term) -> Term: ...

    @abstractmethod
    def table(self, values: Sequence[Any], like: Term) -> Term:
        """A few numbers, in nested sequences."""

    @abstractmethod
    def count(self, stop: Size, like: Term) -> Term:
        """0, 1, 2... as floats."""

    @abstractmethod
    def reshape(self, x: Term, shape: Sequence[Size]) -> Term:
        """One size may be -1."""

    def flatten(self, x: Term, first: int, last: int) -> Term:
        joined = x.shape[first : last + 1]
        if len(joined) == 1:
            return x
        return self.reshape(x, [*x.sizes(0, first), -1, *x.sizes(last + 1)])

    @abstractmethod
    def unsqueeze(self, x: Term, count: int) -> Term:
        """Append axes of size 1."""

    @abstractmethod
    def concat(self, parts: Sequence[Term], axis: int) -> Term: ...

    @abstractmethod
    def slice(self, x: Term, spans: Mapping[int, tuple[Size, Size | None]]) -> Term:
        """The start and stop on each of some axes. A negative stop counts from the end."""

    @abstractmethod
    def reverse(self, x: Term, axis: int) -> Term: ...

    @abstractmethod
    def tile(self, x: Term, repeats: Sequence[Size]) -> Term: ...

    @abstractmethod
    def gather(self, table: Term, rows: Term) -> Term: ...

    @abstractmethod
    def scatter(self, base: Term, places: Term, x: Term, axis: int) -> Term: ...

    @abstractmethod
    def convolve(
        self,
        x: Term,
        weight: Learned,
        bias: Learned | None,
        windows: ops.Windows,
        groups: int,
        transposed: bool = False,
    ) -> Term: ...

    @abstractmethod
    def linear(self, x: Term, rank: int, weight: Learned, bias: Learned | None) -> Term:
        """Along the last axis. The weight is outputs x inputs."""

    @abstractmethod
    def batch_norm(self, x: Term, affine: Affine, decay: float) -> Term:
        """For 2 to 5 axes."""

    @abstractmethod
    def prelu(self, x: Term, slope: Learned) -> Term: ...

    @abstractmethod
    def dropout(self, x: Term, ratio: float) -> Term:
        """Does nothing but in training."""

    @abstractmethod
    def max_pool(self, x: Term, pool: PoolWindows, places: bool) -> list[Term]:
        """The maxima and, if asked for, their places in their planes."""

    @abstractmethod
    def average_pool(self, x: Term, pool: PoolWindows) -> Term: ...

    def global_pool(self, function: str, x: Term) -> Term:
        return self.reduce(function, x, (2, 3))

    @abstractmethod
    def repeat_pixels(self, x: Term, factors: Sequence[int]) -> Term: ...

    @abstractmethod
    def interpolate(self, x: Term, sides: Sequence[Size]) -> Term:
        """Bilinearly, with the corner pixels' centres in place."""

    @abstractmethod
    def roi_pool(self, x: Term, regions: Term, sides: Shape, scale: float) -> Term: ...

    @abstractmethod
    def suppress(self, boxes: Term, scores: Term, settings: Suppression) -> Term:
        """From images x boxes x 4 and images x boxes x classes, SSD's 1 x 1 x detections x 7."""

    @abstractmethod
    def scan(self, body: Body, state: Sequence[Term], sequences: Sequence[Term]) -> tuple[Term, Sequence[Term]]:
        """Runs along the sequences' first axes. Returns the state's first part at every step, and the last state."""
