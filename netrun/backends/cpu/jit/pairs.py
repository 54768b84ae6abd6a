"""Two bfloat16 values in the room of a float, the first in its low half, as AVX512-BF16 multiplies them.

Other processors get the same results from plain instructions, which serves only to test the code that uses pairs.
"""

from llvmlite import ir
from numba import types

from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit.codegen import INT, Builder, Register, primitive
from netrun.backends.cpu.jit.machine import HAS_BFLOAT16, LANES
from netrun.backends.cpu.jit.short import HALVES, rounded
from netrun.backends.cpu.jit.simd import floats


def multiply_add(builder: Builder, together: int, x: Register, y: Register, total: Register) -> Register:
    """total + x * y or, where their lanes hold 2 values `together`, plus both products."""
    if together == 1:
        return c.fma(builder, x, y, total)
    x, y = (builder.bitcast(each, c.WORDS) for each in (x, y))
    if HAS_BFLOAT16:
        return c.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", c.FLOATS, total, x, y)
    for move, amount in (builder.and_, -(1 << 16)), (builder.shl, 16):
        left, right = (builder.bitcast(move(each, c.WORDS(amount)), c.FLOATS) for each in (x, y))
        total = c.fma(builder, left, right, total)
    return total


def _lanes(numbers: list[int]) -> Register:
    return ir.Constant(ir.VectorType(c.I32, len(numbers)), numbers)


@primitive(floats, floats, floats)
def pair_lanes(builder: Builder, first: Register, second: Register) -> Register:
    """Each lane of one vector with the same lane of the other."""
    halves, order = rounded(builder, first, second), [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
    return builder.bitcast(builder.shuffle_vector(halves, halves, _lanes(order)), c.FLOATS)


@primitive(types.void, INT, INT, INT)
def pair_neighbours(builder: Builder, source: Register, count: Register, target: Register) -> None:
    """Rounds up to two vectors' floats, and stores a whole vector, padded with zeros. `target` counts halves."""
    first = c.load(builder, source, count)
    second = c.load(builder, c.offset(builder, source, LANES), c.offset(builder, count, -LANES))
    builder.store(rounded(builder, first, second), c.pointer(builder, target, HALVES, 2), align=2)
