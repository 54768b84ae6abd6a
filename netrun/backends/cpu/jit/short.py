"""Blobs that are stored in bfloat16, and computed with as floats.

The address of one counts its own values, and has SHORT added, which makes it negative. A kernel that is compiled as
`mixed` looks at the sign of each address of a blob; any other takes only floats.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit.codegen import I64, Builder, Register
from netrun.backends.cpu.jit.machine import HAS_BFLOAT16, LANES

SHORT = -(1 << 63)  # a pointer is a multiple of the address, which drops this bit
HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


def is_mixed(*addresses: int) -> int:
    return int(any(address < 0 for address in addresses))


def as_pairs(address: int) -> int:
    """The address of the same memory as floats, each of which has the room of two values."""
    return (address - SHORT) // 2


def rounded(builder: Builder, first: Register, second: Register) -> Register:
    """The lanes of one vector and then of the other, each to the nearest bfloat16, or the even one of two."""
    if HAS_BFLOAT16:
        return c.call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", HALVES, second, first)
    kind = ir.VectorType(c.I32, 2 * LANES)
    both = builder.shuffle_vector(first, second, kind(list(range(2 * LANES))))
    bits = builder.bitcast(both, kind)
    nudge = builder.add(builder.and_(builder.lshr(bits, kind(16)), kind(1)), kind(0x7FFF))
    bits = builder.select(builder.fcmp_ordered("==", both, both), builder.add(bits, nudge), kind(-1))
    return builder.trunc(builder.lshr(bits, kind(16)), HALVES)


def either(builder: Builder, mixed: int, address: Register) -> Iterator[bool]:
    """Branches on whether a blob is short, and yields that in each branch."""
    if not mixed:
        yield False
        return
    with builder.if_else(builder.icmp_signed("<", address, I64(0))) as branches:
        for short, branch in zip((True, False), branches, strict=True):
            with branch:
                yield short


def load(builder: Builder, short: bool, address: Register, count: Register | None) -> Register:
    if not short:
        return c.load(builder, address, count)
    bits = builder.zext(c.load(builder, address, count, c.SHORTS), c.WORDS)
    return builder.bitcast(builder.shl(bits, c.WORDS(16)), c.FLOATS)


def load_either(builder: Builder, mixed: int, address: Register, count: Register | None) -> Register:
    result = cgutils.alloca_once(builder, c.FLOATS)
    for short in either(builder, mixed, address):
        builder.store(load(builder, short, address, count), result)
    return builder.load(result)


def store(builder: Builder, short: bool, address: Register, value: Register, count: Register | None) -> None:
    if short:
        twice = rounded(builder, value, value)
        value = builder.shuffle_vector(twice, twice, c.WORDS(list(range(LANES))))
    c.store(builder, address, value, count)


def to_fetch(builder: Builder, mixed: int, address: Register) -> Register:
    """The same place, counted in floats."""
    return builder.ashr(address, builder.lshr(address, I64(63))) if mixed else address
