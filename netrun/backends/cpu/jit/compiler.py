"""Compiles kernels on first use, through a disk cache, and passes them their arguments.

A kernel is a serial function of (address of its arguments, task number, address of this thread's scratch memory).
Its arguments are a NamedTuple of ints, floats and such tuples, which it reads back with `unpack`.
"""

import functools
import hashlib
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from netrun import backends, randomness
from netrun.backends import formulas
from netrun.backends.cpu.jit import codegen, machine
from netrun.backends.cpu.jit.codegen import AS_GIVEN, I64, INT, Builder, Register, primitive
from netrun.backends.cpu.jit.kernel_cache import cached_cfunc
from netrun.formats.files import cache_folder
from netrun.plan.ops import update
from netrun.plan.ops.objectives import multibox, scores
from netrun.plan.symbolic import step

Function = TypeVar("Function", bound=Callable[..., Any])

_CONSTANTS = randomness, formulas, multibox, scores, update  # the other modules whose constants are compiled in
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def inline(function: Function) -> Function:
    """Let kernels call this function."""
    overload(function, strict=False, jit_options=_OPTIONS | {"forceinline": True})(lambda *_: function)
    return function


def specialized(function: Function) -> Function:
    """Like `inline`, but compiled anew for each value of its constant arguments."""
    options = _OPTIONS | {"forceinline": True}
    overload(function, strict=False, prefer_literal=True, jit_options=options)(lambda *_: function)
    return function


class Kernel:
    """A function of integers, compiled to the C calling convention. Each `variant` of a closure is cached apart."""

    def __init__(self, function: Callable[..., None], variant: object = "") -> None:
        function.__qualname__ = f"{function.__name__}{variant}"
        self._function = function

    @functools.cached_property
    def compiled(self) -> Any:
        signature = types.void(*[INT] * self._function.__code__.co_argcount)
        return cached_cfunc(self._function, signature, _OPTIONS, _kernel_folder())

    @functools.cached_property
    def call(self) -> Callable[..., None]:
        """Runs the kernel from Python, without the interpreter's lock."""
        return self.compiled.ctypes

    @property
    def address(self) -> int:
        return self.compiled.address


@functools.cache
def _kernel_folder() -> Path:
    return cache_folder() / sources_digest(Path(backends.__file__).with_name("cpu"))


def sources_digest(folder: Path) -> str:
    """A hash of every source in or below the folder, and of all else that decides what a kernel compiles to."""
    digest = hashlib.sha256(f"{machine.VECTORS} {numba.__version__}".encode())
    for source in *sorted(folder.rglob("*.py")), *(Path(str(module.__file__)) for module in _CONSTANTS):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _packer(kind: Any) -> Callable[..., bytes]:
    def codes(kind: Any) -> str:
        return {int: "q", float: "d"}.get(kind) or "".join(map(codes, kind.__annotations__.values()))

    return step(struct.Struct(codes(kind)).pack)


def pack(arguments: tuple[Any, ...] | bytes) -> bytes:
    return arguments if isinstance(arguments, bytes) else _packer(type(arguments))(*_flat(arguments))


def _flat(values: tuple[Any, ...]) -> list[Any]:
    result: list[Any] = []
    for value in values:
        if isinstance(value, tuple):
            result += _flat(value)
        else:
            result.append(value)
    return result


def _numba_type(kind: Any) -> Any:
    if kind in (int, float):
        return INT if kind is int else types.float64
    return types.BaseTuple.from_types([*map(_numba_type, kind.__annotations__.values())], kind)


@intrinsic
def unpack(_: Any, kind: Any, address: Any) -> Any:
    """The NamedTuple of this class that `pack` made, from an address that counts its 8-byte fields."""
    result = _numba_type(kind.instance_class)

    def generate(context: Any, builder: Builder, signature: Any, registers: Any) -> Register:
        return builder.load(codegen.pointer(builder, registers[1], context.get_value_type(result), 8))

    return result(kind, INT), generate


@primitive(types.void, INT, AS_GIVEN)
def invoke(builder: Builder, address: Register, arguments: list[Register]) -> None:
    """Call a compiled Kernel. Unlike an inline function, it is not compiled again for each caller."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)
