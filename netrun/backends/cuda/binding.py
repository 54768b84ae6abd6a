"""What an implementation of an op is given to make its calls with, and the one launcher that they all go through.

CuPy checks nothing about a kernel's arguments, so the launcher casts and checks them by the kernel's C signature.
"""

import functools
import re
from collections.abc import Iterable
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from netrun.backends.cuda import bfloat16
from netrun.backends.reference import Arrays, Call
from netrun.backends.tuning import Registry, finish_of
from netrun.plan.graph import Node, Value
from netrun.plan.memory import aligned

if TYPE_CHECKING:
    from netrun.backends.cuda.backend import CudaBackend

Calls = Iterable[Call]

BLOCK = 128  # threads
PACK_BYTES = 16  # the widest load
FLOAT = np.dtype(np.float32)
_C_TYPES: dict[str, Any] = {"float": np.float32, "int": np.int32, "unsigned": np.uint32, "unsigned char": np.uint8}
_KERNELS = resources.files(__package__) / "kernels"

tuned = Registry()


class Pointer(NamedTuple):
    address: int
    dtype: np.dtype[Any]

    def moved(self, elements: int) -> "Pointer":
        return Pointer(self.address + elements * self.dtype.itemsize, self.dtype)


class Output(NamedTuple):
    """The parameters of the kernels' OUTPUT macro."""

    y: Pointer
    addend: Pointer | None = None
    relu: bool = False
    gate: Pointer | None = None

    def moved(self, elements: int) -> "Output":
        y, addend, gate = (operand and operand.moved(elements) for operand in (self.y, self.addend, self.gate))
        assert y
        return Output(y, addend, self.relu, gate)


def lanes(pointer: Pointer | None, *lengths: int) -> int:
    """V for data of this type whose rows and offsets have these lengths."""
    assert pointer
    widest = PACK_BYTES // pointer.dtype.itemsize
    return 1 if any(length % widest for length in lengths) else widest


@functools.cache
def source(file: str, stored: str, converted: str, width: int, variant: int) -> str:
    macros = {"T": stored, "S": converted, "V": width, "VARIANT": variant}
    defines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return defines + (_KERNELS / "common.cuh").read_text() + (_KERNELS / f"{file}.cu").read_text()


@functools.cache
def _signature(file: str, name: str) -> list[tuple[str, bool]]:
    """Each parameter's type, and whether it is a pointer to that."""
    text = source(file, "float", "float", 1, 0).replace("\\\n", "")
    [parameters] = re.findall(rf"KERNEL {name}\(([^)]*)\)", text)
    for macro, expansion in re.findall(r"#define (OUTPUT|WINDOWS) (.*)", text):
        parameters = parameters.replace(macro, expansion)
    return [
        (kind, bool(star)) for kind, star in re.findall(r"\s*(?:const )?([\w ]+?) ?(\*?) ?\b\w+(?:,|$)", parameters)
    ]


class Binder:
    node: Node

    def __init__(self, backend: "CudaBackend", arrays: Arrays, workspace: int) -> None:
        self.backend, self.arrays = backend, arrays
        self.kept: list[object] = []
        self.workspace_size = 0
        self._workspace = workspace

    def start(self, node: Node) -> None:
        self.node, self._used = node, 0

    def at(self, value: Value | None) -> Any:
        """A Pointer, or None for no value."""
        return value and Pointer(self.arrays[value].data.ptr, self.arrays[value].dtype)

    @property
    def inputs(self) -> list[Any]:
        return [self.at(value) for value in self.node.inputs]

    @property
    def outputs(self) -> list[Any]:
        return [self.at(value) for value in self.node.outputs]

    @property
    def output(self) -> Output:
        epilogue = finish_of(self.node)
        assert epilogue
        return Output(self.at(self.node.output), self.at(epilogue.addend), epilogue.relu, self.at(epilogue.gate))

    def keep(self, table: NDArray[Any]) -> Pointer:
        """A constant array, put on the device for as long as the calls live."""
        array = self.backend.xp.asarray(table)
        self.kept.append(array)
        return Pointer(array.data.ptr, array.dtype)

    def temporary(self, count: int, dtype: DTypeLike = FLOAT) -> Pointer:
        """Memory that this node's calls share, and the next node's overwrite."""
        pointer = Pointer(self._workspace + self._used, np.dtype(dtype))
        self._used += aligned(count * pointer.dtype.itemsize)
        self.workspace_size = max(self.workspace_size, self._used)
        return pointer

    def launch(self, kernel: str, threads: int, *arguments: Any, width: int = 1, variant: int = 0) -> Call:
        """A call of the kernel "file.name". The pointers that it is given for T and S decide those types."""
        file, name = kernel.split(".")
        flat: list[Any] = [
            item
            for argument in (threads, *arguments)
            for item in (argument if isinstance(argument, Output) else [argument])
        ]
        types, cast = dict(_C_TYPES), []
        for (kind, is_pointer), argument in zip(_signature(file, name), flat, strict=True):
            if is_pointer and argument is not None:
                assert types.setdefault(kind, argument.dtype) == argument.dtype, (
                    f"{kernel} is given {argument} for {kind}*"
                )
            cast.append(np.uint64(argument.address if argument else 0) if is_pointer else types[kind](argument))
        names = {FLOAT: "float", bfloat16.STORED: "bfloat16"}
        stored = types.get("T", FLOAT)
        module = self.backend.device.module(source(file, names[stored], names[types.get("S", stored)], width, variant))
        return functools.partial(module.get_function(name), (-(-threads // BLOCK),), (BLOCK,), tuple(cast))
