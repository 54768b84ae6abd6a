"""Building blocks for the primitives that are written directly in LLVM's instructions.

An address is an integer that counts elements from the start of memory: floats unless stated. Zero means absent.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from netrun.backends.cpu.jit.machine import FREE_MASKS, LANES

Builder = Any  # llvmlite's IRBuilder
Register = Any  # one of its values

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS, BYTES, FLAGS = (ir.VectorType(lane, LANES) for lane in (F32, I32, I8, ir.IntType(1)))
DOUBLES, SHORTS = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(ir.IntType(16), LANES)
_LANES = {FLOATS: (4, "f32"), SHORTS: (2, "i16"), BYTES: (1, "i8")}  # each one's bytes, and LLVM's name for it
ZEROS = ir.Constant(FLOATS, None)
INT = types.int64
LITERAL = object()  # an integer known at compile time, which the emitter receives as a Python int
AS_GIVEN = object()  # a tuple, which the emitter receives as a list of registers


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *registers)` into a function that kernels can call with these Numba types."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *given: Any) -> Any:
            pairs = list(zip(parameters, given, strict=True))
            if any(wanted is LITERAL and not isinstance(kind, types.IntegerLiteral) for wanted, kind in pairs):
                return None

            def generate(context: Any, builder: Builder, signature: Any, registers: Any) -> Any:
                def argument(wanted: Any, kind: Any, register: Register) -> Any:
                    if wanted is AS_GIVEN:
                        return cgutils.unpack_tuple(builder, register)
                    return kind.literal_value if wanted is LITERAL else register

                return emit(builder, *map(argument, parameters, given, registers))

            return result(*(kind if wanted in (LITERAL, AS_GIVEN) else wanted for wanted, kind in pairs)), generate

        typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        typer.__name__ = emit.__name__
        return intrinsic(prefer_literal=LITERAL in parameters)(typer)

    return decorate


def call(builder: Builder, name: str, result: Any, *arguments: Register) -> Register:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pointer(builder: Builder, address: Register, kind: Any = F32, width: int = 4) -> Register:
    return builder.inttoptr(builder.mul(address, I64(width)), kind.as_pointer())


def offset(builder: Builder, base: Register, index: Register | int, step: Register | int = 1) -> Register:
    index, step = (I64(x) if isinstance(x, int) else x for x in (index, step))
    return builder.add(base, builder.mul(index, step))


def entry(builder: Builder, address: Register) -> Register:
    """From a table of int64, whose addresses count its own elements."""
    return builder.load(pointer(builder, address, I64, 8))


def smaller(builder: Builder, first: Register, second: Register) -> Register:
    return call(builder, "llvm.smin.i64", I64, first, second)


def is_set(builder: Builder, integer: Register) -> Register:
    return builder.icmp_signed("!=", integer, I64(0))


def broadcast(builder: Builder, scalar: Register) -> Register:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, ir.Constant(WORDS, None))


def constant(value: float) -> Register:
    return ir.Constant(FLOATS, [float(value)] * LANES)


def fma(builder: Builder, x: Register, y: Register, z: Register) -> Register:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


@contextmanager
def for_each_bit(builder: Builder, word: Register) -> Iterator[Register]:
    """A loop over the places of the bits that are set, from the lowest."""
    rest, body, after = cgutils.alloca_once(builder, I64), builder.append_basic_block(), builder.append_basic_block()
    builder.store(word, rest)
    builder.cbranch(is_set(builder, word), body, after)
    builder.position_at_end(body)
    word = builder.load(rest)
    yield builder.cttz(word, cgutils.true_bit)
    builder.store(builder.and_(word, builder.sub(word, I64(1))), rest)
    builder.cbranch(is_set(builder, builder.load(rest)), body, after)
    builder.position_at_end(after)


def prefetch(builder: Builder, address: Register, nearest: bool = False) -> None:
    """Ask for a line in the second-level cache, or in the nearest. Any address is safe."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, I8), I32(0), I32(2 + nearest), I32(1))


def claim(builder: Builder, address: Register) -> None:
    """Ask for a line that is about to be written. Otherwise each store waits while other cores give up their copies."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, I8), I32(1), I32(3), I32(1))


def first_lanes(builder: Builder, count: Register) -> Register:
    lanes = ir.Constant(WORDS, list(range(LANES)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))


def load(builder: Builder, address: Register, count: Register | None = None, kind: Any = FLOATS) -> Register:
    """A vector. With `count`, only that many lanes are read, and the rest are zero."""
    width, name = _LANES[kind]
    source = pointer(builder, address, kind, width)
    if count is None:
        return builder.load(source, align=width)

    def part() -> Register:
        lanes = first_lanes(builder, count)
        return call(builder, f"llvm.masked.load.v{LANES}{name}.p0", kind, source, I32(width), lanes, kind(None))

    if FREE_MASKS:
        return part()
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(builder.load(source, align=width), result)
        with partial:
            builder.store(part(), result)
    return builder.load(result)


def load_optional(builder: Builder, operand: Register, place: Register, count: Register) -> Register:
    """Zeros if the operand is absent. Masking off every lane would do, but is very slow at an unmapped address."""
    result = cgutils.alloca_once_value(builder, ZEROS)
    with builder.if_then(is_set(builder, operand)):
        builder.store(load(builder, builder.add(operand, place), count), result)
    return builder.load(result)


def store(builder: Builder, address: Register, value: Register, count: Register | None = None) -> None:
    """A vector, or its first `count` lanes."""
    width, name = _LANES[value.type]
    target = pointer(builder, address, value.type, width)

    if count is None:
        builder.store(value, target, align=width)
    elif FREE_MASKS:
        lanes = first_lanes(builder, count)
        call(builder, f"llvm.masked.store.v{LANES}{name}.p0", ir.VoidType(), value, target, I32(width), lanes)
    else:
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
            with whole:
                builder.store(value, target, align=width)
            with partial:
                _store_in_pieces(builder, builder.mul(address, I64(width)), value, count, width)


def _store_in_pieces(builder: Builder, byte: Register, value: Register, count: Register, width: int) -> None:
    """Half a vector, a quarter and so on. AMD's masked store of AVX2 takes as long as a dozen plain ones."""
    count, rest = call(builder, "llvm.smax.i64", I64, count, I64(0)), cgutils.alloca_once_value(builder, value)
    for size in (LANES >> halvings for halvings in range(1, LANES.bit_length())):
        with builder.if_then(is_set(builder, builder.and_(count, I64(size)))):
            lanes, done = builder.load(rest), builder.and_(count, I64(-2 * size))
            piece = builder.shuffle_vector(lanes, lanes, ir.Constant(ir.VectorType(I32, size), list(range(size))))
            builder.store(piece, pointer(builder, offset(builder, byte, done, width), piece.type, 1), align=width)
            moved = ir.Constant(WORDS, [lane % size + size for lane in range(LANES)])
            builder.store(builder.shuffle_vector(lanes, lanes, moved), rest)
