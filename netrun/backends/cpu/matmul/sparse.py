"""A product that skips the zeros of its left operand, which after a ReLU are half of its values or more.

The depth is cut into chunks, and one word for each row and chunk marks the values that are not zero. A row's sums for
several panels stay in registers while it visits those. They grow in the microkernel's order, and so get its bits.
"""

import functools
import math
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from netrun.backends.cpu.binding import Binder, ceil_div, round_up
from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit import epilogue
from netrun.backends.cpu.jit.codegen import AS_GIVEN, I64, INT, LITERAL, Builder, Register, primitive
from netrun.backends.cpu.jit.compiler import Kernel, inline
from netrun.backends.cpu.jit.machine import LANES, LINE, LOADS_KEEP_UP, PANEL
from netrun.backends.cpu.jit.pairs import multiply_add
from netrun.backends.cpu.jit.simd import entry, get_word, prefetch, put_entry, transpose_rows
from netrun.backends.cpu.offset_tables import Grid, multiples

CHUNK = 512 // LANES  # depths; that many rows of the panels fill half of the first-level cache, or up to 24 KB
# How many panels are taken at once. Eight sums keep a processor busy, and twelve leave it some registers.
FEWEST, USUAL, MOST = (ceil_div(vectors * LANES, PANEL) for vectors in (6, 8, 12))
SAMPLES, MOST_NONZERO = 64, 48  # of a block's values; with fewer zeros than that, the microkernel is as fast
LEAST_WORK = 300_000  # multiplications in a block
UNSIGNED = 0x7FFF7FFF  # the bits that tell a pair of bfloat16 values, or any float that is not denormal, from zero


class Skipping(NamedTuple):
    """How a task skips zeros. Places count from the start of its scratch memory."""

    mark: int = 0  # none if the product is not suited
    multiply: int = 0
    run: int = 0  # how many of the left operand's values lie side by side, along its depth or else its rows
    marks: int = 0
    sums: int = 0
    copy: int = 0  # where a left operand whose rows lie side by side is transposed to
    copy_rows: int = 0
    counting: int = 0


def skipping(
    binder: Binder, rows: Grid, depth: Grid, block: tuple[int, int, int], start: int, variant: tuple[int, int]
) -> Skipping:
    """For blocks of this many rows, depths and columns, with the scratch memory from `start` on.

    The `variant` is the microkernel's.
    """
    (height, deep, width), run = block, depth.run if depth.run > 1 else rows.run
    wide = panels_at_once(width) > 0 and math.prod(block) >= LEAST_WORK
    if not (LOADS_KEEP_UP and wide and min(run, deep) >= CHUNK // 2):
        return Skipping()
    sums = start + round_up(2 * (height + 1) * (4 * deep // CHUNK + 2), LINE)
    copy, step = sums + height * MOST * PANEL, (ceil_div(deep, LINE) | 1) * LINE
    binder.need_scratch(copy + (height + LANES) * step * (depth.run == 1))
    tables = (copy, multiples(binder, height + 1, step), multiples(binder, deep, 1)) if depth.run == 1 else ()
    return Skipping(mark.address, _multiplier(*variant).address, run, start, sums, *tables)


@inline
def panels_at_once(columns: int) -> int:
    """How many of the panels of this many columns to take next; 0 if they are too few."""
    panels = (columns + LANES - 1) // PANEL  # that are of the full width
    return 0 if panels < FEWEST else panels if panels <= MOST else USUAL


@inline
def is_sparse(a: int, a_rows: int, rows: int, a_depth: int, depth: int) -> bool:
    """Whether a sample of this block has enough zeros."""
    nonzero = 0
    for i in range(SAMPLES):
        row, d = (i * 27 % SAMPLES) * rows // SAMPLES, i * depth // SAMPLES
        nonzero += get_word(a + entry(a_rows + row) + entry(a_depth + d)) & UNSIGNED != 0
    return nonzero <= MOST_NONZERO


@inline
def transpose_left(left: tuple[int, int, int, int, int], row: int, run: int, copy: int, step: int) -> None:
    """Copies a block that starts at this row, and whose rows lie side by side, into rows that are `step` apart."""
    a, a_rows, rows, a_depth, depth = left
    for d in range(0, depth, LANES):
        for later in range(d + LANES, min(d + 2 * LANES, depth)):
            for i in range(0, rows, LINE):
                prefetch(a + entry(a_rows + i) + entry(a_depth + later))
        i = 0
        while i < rows:
            count = min(LANES, rows - i, run - (row + i) % run)
            transpose_rows(a + entry(a_rows + i), a_depth + d, depth - d, count, copy + i * step + d, step)
            i += count


@primitive(INT, INT, INT)
def _nonzero(builder: Builder, address: Register, count: Register) -> Register:
    """A bit for each lane."""
    bits = builder.bitcast(c.load(builder, address, count), c.WORDS)
    lanes = builder.icmp_unsigned("!=", builder.and_(bits, c.WORDS(UNSIGNED)), c.WORDS(0))
    return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), I64)


@Kernel
def mark(a: int, a_rows: int, rows: int, a_depth: int, depth: int, first: int, run: int, marks: int) -> None:
    """For each chunk: its length, and each row's word. The block starts at the depth `first`."""
    chunks = d = 0
    while d < depth:
        length = min(CHUNK, depth - d, run - (first + d) % run)
        put_entry(marks + chunks * (rows + 1), length)
        chunks, d = chunks + 1, d + length
    for row in range(rows):
        d = 0
        for at in range(marks, marks + chunks * (rows + 1), rows + 1):
            source, length, word = a + entry(a_rows + row) + entry(a_depth + d), entry(at), 0
            if length == CHUNK:
                for i in range(CHUNK // LANES):
                    word |= _nonzero(source + i * LANES, LANES) << i * LANES
            else:
                for i in range(0, length, LANES):
                    word |= _nonzero(source + i, length - i) << i
            put_entry(at + 1 + row, word)
            d += length


@functools.cache
def _multiplier(together: int, mixed: int) -> Kernel:
    def multiply_marked(
        a: int,
        a_rows: int,
        rows: int,
        a_depth: int,
        depth: int,
        b: int,
        columns: int,
        bias: int,
        y_rows: int,
        y: int,
        addend: int,
        relu: int,
        gate: int,
        slopes: int,
        ahead: int,
        panel_step: int,
        marks: int,
        sums: int,
    ) -> None:
        """As the microkernel, for several panels that are `panel_step` apart. Those at `ahead` come next."""
        d = 0
        while d < depth:
            length = entry(marks)
            last = d + length == depth
            _chunk(
                together,
                mixed,
                (a + entry(a_depth + d), a_rows, rows, marks + 1),
                (b + d * PANEL, columns, bias, panel_step, ahead if last else b + (d + length) * PANEL),
                (y_rows, y, addend, relu, gate, slopes),
                (sums, d, int(last)),
            )
            marks, d = marks + rows + 1, d + length

    return Kernel(multiply_marked, f"{together}{mixed}")


@primitive(types.void, LITERAL, LITERAL, AS_GIVEN, AS_GIVEN, AS_GIVEN, AS_GIVEN)
def _chunk(
    builder: Builder, together: int, mixed: int, left: Register, right: Register, result: Register, progress: Register
) -> None:
    count = builder.sdiv(builder.add(right[1], I64(PANEL - 1)), I64(PANEL))
    for panels in range(FEWEST, MOST + 1):
        with builder.if_then(builder.icmp_signed("==", count, I64(panels))), cgutils.for_range(builder, left[2]) as row:
            _row(builder, together, mixed, panels, row.index, left, right, result, progress)


def _row(builder: Builder, together: int, mixed: int, panels: int, row: Register, *operands: Register) -> None:
    left, right, result, progress = operands
    a, a_rows, rows, marks = left
    b, columns, bias, panel_step, ahead = right
    y_rows, *output = result
    stored, resuming, last = progress
    places = range(0, panels * PANEL, LANES)
    kept = [c.offset(builder, c.offset(builder, stored, row, panels * PANEL), place) for place in places]

    later = c.smaller(builder, builder.add(row, I64(2)), builder.sub(rows, I64(1)))
    for line in range(0, CHUNK, LINE):
        c.prefetch(builder, c.offset(builder, builder.add(a, c.entry(builder, builder.add(a_rows, later))), line), True)
    with builder.if_then(builder.icmp_signed("<", row, I64(CHUNK * PANEL // LINE))):
        for panel in range(panels):
            c.prefetch(builder, c.offset(builder, c.offset(builder, ahead, row, LINE), panel, panel_step))

    sums = [cgutils.alloca_once(builder, c.FLOATS) for _ in places]
    with builder.if_else(c.is_set(builder, resuming)) as (resumed, fresh):
        with resumed:
            for total, at in zip(sums, kept, strict=True):
                builder.store(c.load(builder, at), total)
        with fresh:
            for total in sums:
                builder.store(c.ZEROS, total)

    source = c.pointer(builder, builder.add(a, c.entry(builder, builder.add(a_rows, row))))
    starts = [c.pointer(builder, c.offset(builder, b, panel, panel_step)) for panel in range(panels)]
    with c.for_each_bit(builder, c.entry(builder, builder.add(marks, row))) as d:
        x = c.broadcast(builder, builder.load(builder.gep(source, [d])))
        for place, total in zip(places, sums, strict=True):
            at = builder.gep(starts[place // PANEL], [c.offset(builder, I64(place % PANEL), d, PANEL)])
            factor = builder.load(builder.bitcast(at, c.FLOATS.as_pointer()), align=4)
            builder.store(multiply_add(builder, together, x, factor, builder.load(total)), total)

    with builder.if_else(c.is_set(builder, last)) as (finished, unfinished):
        with finished:
            counts = [None] * (len(places) - 1) + [builder.sub(columns, I64(places[-1]))]
            start = c.entry(builder, builder.add(y_rows, row))
            upcoming = c.entry(builder, builder.add(y_rows, later))
            epilogue.prefetch_output(
                builder, output, [c.offset(builder, upcoming, at) for at in places if not at % LINE], mixed
            )
            epilogue.store_sums(builder, output, bias, [(start, sums)], counts, mixed)
        with unfinished:
            for total, at in zip(sums, kept, strict=True):
                c.store(builder, at, builder.load(total))
