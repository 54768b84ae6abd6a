"""The pointers and the one kernel launcher with which a GPU op's lowering makes its calls.

CuPy checks nothing about a kernel's arguments, so the launcher casts and checks them by the kernel's C signature.
"""

import functools
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from netrun.backends import bfloat16
from netrun.backends.cuda.cudnn_plans import CudnnPlan, Problem
from netrun.backends.cuda.device import Device
from netrun.backends.reference import Arrays, Call
from netrun.backends.tuning import Registry, finish_of
from netrun.plan.graph import Node, Value
from netrun.plan.memory import aligned

Calls = Iterable[Call]

BLOCK = 256  # threads
PACK_BYTES = 16  # the widest load
FLOAT = np.dtype(np.float32)
_C_TYPES: dict[str, Any] = {"float": np.float32, "int": np.int32, "unsigned": np.uint32, "unsigned char": np.uint8}
_C_NAMES = {np.dtype(dtype): name for name, dtype in _C_TYPES.items()} | {bfloat16.STORED: "bfloat16"}
_KERNELS = resources.files(__package__) / "kernels"

tuned = Registry()


class Pointer(NamedTuple):
    address: int
    dtype: np.dtype[Any]
    gap: int = 0  # the values between its rows, where it is some of the channels of a wider array

    def moved(self, elements: int, gap: int = 0) -> "Pointer":
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype, gap)


class OutputArguments(NamedTuple):
    """What becomes the parameters of the kernels' OUTPUT macro."""

    y: Any
    addend: Pointer | None = None
    relu: bool = False
    gate: Pointer | None = None
    length: int = 1  # of a row, which matters where there are gaps

    @property
    def bare(self) -> bool:
        """Whether it has no epilogue."""
        return not (self.addend or self.relu or self.gate)

    def arguments(self, width: int) -> tuple[Any, ...]:
        gaps = [each.gap if each else 0 for each in (self.y, self.addend, self.gate)]
        assert not any(gaps) or not any(size % width for size in (self.length, *gaps))
        return *self[:4], max(self.length // width, 1), *(gap // width for gap in gaps)


def lanes(pointer: Pointer | None, *lengths: int) -> int:
    """V for data of this type whose rows and offsets have these lengths."""
    assert pointer
    widest = PACK_BYTES // pointer.dtype.itemsize
    return 1 if any(length % widest for length in lengths) else widest


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@functools.cache
def source(file: str, stored: str, second: str, width: int, variant: int) -> str:
    macros = {"T": stored, "S": second, "V": width, "VARIANT": variant, "BLOCK": BLOCK}
    defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return defines + "".join((_KERNELS / name).read_text("utf-8") for name in ("common.cuh", f"{file}.cu"))


@functools.cache
def _signature(file: str, name: str) -> list[tuple[str, bool]]:
    """Each parameter's type, and whether it is a pointer to that."""
    text = source(file, "float", "float", 1, 0).replace("\\\n", "")
    [parameters] = re.findall(rf"KERNEL {name}\(([^)]*)\)", text)
    for macro, expansion in re.findall(r"#define ([A-Z]+) (.*,.*)", text):
        parameters = parameters.replace(macro, expansion)
    return [
        (kind, bool(star)) for kind, star in re.findall(r"\s*(?:const )?([\w ]+?) ?(\*?) ?\b\w+(?:,|$)", parameters)
    ]


def launch(
    device: Device,
    kernel: str,
    threads: int,
    *arguments: Any,
    width: int = 1,
    variant: int = 0,
    types: Mapping[str, np.dtype[Any]] | None = None,
) -> Call:
    """A call of the kernel "file.name". The pointers that it is given for T and S decide those, unless `types` does."""
    file, name = kernel.split(".")
    flat: list[Any] = [threads]
    for argument in arguments:
        flat += argument.arguments(width) if isinstance(argument, OutputArguments) else [argument]
    known, cast = {**_C_TYPES, **(types or {})}, []
    for (kind, is_pointer), argument in zip(_signature(file, name), flat, strict=True):
        if is_pointer and argument is not None:
            assert known.setdefault(kind, argument.dtype) == argument.dtype, f"{kernel} is given {argument} for {kind}*"
        cast.append(np.uint64(argument.address if argument else 0) if is_pointer else known[kind](argument))
    stored = known.get("T", FLOAT)
    module = device.module(source(file, _C_NAMES[stored], _C_NAMES[known.get("S", stored)], width, variant))
    return functools.partial(module.get_function(name), (-(-threads // BLOCK),), (BLOCK,), tuple(cast))


class Planner(Protocol):
    """Chooses among cuDNN's plans."""

    precision: str
    deterministic: bool

    def plan(self, problem: Problem) -> CudnnPlan:
        """One for the problem, or for its convolution alone."""


class CudaBinder:
    """Lowers a run of nodes to calls. It gives each node its addresses, and measures the workspace that they need."""

    node: Node

    def __init__(self, device: Device, planner: Planner, arrays: Arrays, workspace: int) -> None:
        self.device, self.planner, self.arrays = device, planner, arrays
        self.launch = functools.partial(launch, device)
        self.kept: list[object] = []
        self.workspace_size = 0
        self._workspace = workspace

    def lower(self, nodes: Sequence[Node]) -> list[Call]:
        self._waiting, calls = deque(nodes), list[Call]()
        while self._waiting:
            self.node, self._used = self._waiting.popleft(), 0
            calls += tuned[type(self.node.op)].lower(self.node.op, self)
        return calls

    def take(self, suits: Callable[[Node], object]) -> Node | None:
        """The next node, if it suits. The caller then does its work too."""
        return self._waiting.popleft() if self._waiting and suits(self._waiting[0]) else None

    def at(self, value: Value | None) -> Any:
        """A Pointer, or None for no value."""
        if value is None:
            return None
        array, spare = self.arrays[value], self.span(value) - value.size
        return Pointer(array.data.ptr, array.dtype, spare and spare // (value.size // value.shape[1]))

    def span(self, value: Value) -> int:
        """The number of values that its memory would hold, with the gaps after its rows."""
        array = self.arrays[value]
        reaches = (side * step for side, step in zip(array.shape, array.strides, strict=True) if side > 1)
        return max(reaches, default=array.itemsize) // array.itemsize

    @property
    def inputs(self) -> list[Any]:
        return [self.at(value) for value in self.node.inputs]

    @property
    def outputs(self) -> list[Any]:
        return [self.at(value) for value in self.node.outputs]

    @property
    def output(self) -> OutputArguments:
        return self.output_of(self.node)

    def output_of(self, node: Node) -> OutputArguments:
        finish, channels = finish_of(node), node.output.shape[1:2] or (1,)
        assert finish
        return OutputArguments(
            self.at(node.output), self.at(finish.addend), finish.relu, self.at(finish.gate), *channels
        )

    def keep(self, table: NDArray[Any]) -> Pointer:
        """A constant array, put on the device for as long as the calls live."""
        array = self.device.cupy.asarray(np.ascontiguousarray(table))
        self.kept.append(array)
        return Pointer(array.data.ptr, array.dtype)

    def temporary(self, count: int, dtype: DTypeLike = FLOAT) -> Pointer:
        """Memory that this node's calls share, and the next node's overwrite."""
        pointer = Pointer(self._workspace + self._used, np.dtype(dtype))
        self._used += aligned(count * pointer.dtype.itemsize)
        self.workspace_size = max(self.workspace_size, self._used)
        return pointer
