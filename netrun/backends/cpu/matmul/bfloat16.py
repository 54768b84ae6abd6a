"""Rounds a product's operands to bfloat16 as it copies them, with two neighbouring depths in each float's room.

To the microkernel that is a product of half the depth. Sums stay float32. A left operand that is stored in bfloat16
is in pairs already.
"""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, ceil_div
from netrun.backends.cpu.jit.compiler import Kernel, inline
from netrun.backends.cpu.jit.machine import LANES, LINE
from netrun.backends.cpu.jit.pairs import pair_lanes, pair_neighbours
from netrun.backends.cpu.jit.simd import entry, load, local_block, prefetch, store, transpose_block
from netrun.backends.cpu.matmul.microkernel import in_panels
from netrun.backends.cpu.offset_tables import Grid

LEAST_DEPTH, LEAST_COLUMNS = 32, 24  # a smaller product saves less than the copy costs, and stays in float32
ROWS_AHEAD = 12


def depths_per_float(bfloat16: bool, depth: int, columns: int, packed: bool) -> int:
    """2 if a product of this size is done in pairs, and else 1. With `packed` weights, it seldom has to copy."""
    return 2 if bfloat16 and depth >= LEAST_DEPTH and (packed or columns >= LEAST_COLUMNS) else 1


class Rounding(NamedTuple):
    """How a task copies a block of its left operand."""

    kernel: int = 0  # none in float32
    run: int = 0  # how many of the operand's values lie side by side
    copy: int = 0  # from the start of the scratch memory
    step: int = 0
    rows: int = 0  # the copy's tables
    depth: int = 0


def rounding(
    binder: Binder, rows: Grid, depth: Grid, block: tuple[int, int], start: int
) -> tuple[Rounding, Grid, Grid, int]:
    """For blocks of this many rows and pairs. Also returns the copy's rows and depth, and where it ends."""
    (height, deep), along = block, depth.run >= min(rows.run, LANES)
    step = (ceil_div((deep if along else height) + LANES, LINE) | 1) * LINE
    kernel, run = (_round_along, depth.run) if along else (_round_across, rows.run)
    rows, depth = Grid((height,), (step if along else 1,)), Grid((deep,), (1 if along else step,))
    tables = rows.table(binder), depth.table(binder)
    return Rounding(kernel.address, run, start, step, *tables), rows, depth, start + step * (height if along else deep)


@Kernel
def _round_along(
    a: int, a_rows: int, rows: int, a_depth: int, depth: int, _: int, first: int, run: int, copy: int, step: int
) -> None:
    """Copies a block that starts at the depth `first`, and whose depths lie side by side."""
    d = 0
    while d < depth:
        length, start = min(depth - d, run - (first + d) % run), a + entry(a_depth + d)
        padded = length + depth % 2 * (d + length == depth)
        for row in range(rows):
            source, target = start + entry(a_rows + row), 2 * (copy + row * step) + d
            for i in range(0, padded, 2 * LANES):
                pair_neighbours(source + i, length - i, target + i)
        d += length


@Kernel
def _round_across(
    a: int, a_rows: int, rows: int, a_depth: int, depth: int, first: int, _: int, run: int, copy: int, step: int
) -> None:
    """Copies a block that starts at the row `first`, and whose rows lie side by side."""
    row = 0
    while row < rows:
        length, start = min(rows - row, run - (first + row) % run), a + entry(a_rows + row)
        for d in range(0, depth, 2):
            for later in range(d + ROWS_AHEAD, min(d + ROWS_AHEAD + 2, depth)):
                for i in range(0, length, LINE):
                    prefetch(start + entry(a_depth + later) + i)
            even, odd = start + entry(a_depth + d), start + entry(a_depth + min(d + 1, depth - 1))
            for i in range(0, length, LANES):
                _pair_rows(even + i, odd + i, length - i, d + 1 < depth, copy + d // 2 * step + row + i)
        row += length


@inline
def _pair_rows(even: int, odd: int, count: int, has_odd: bool, target: int) -> None:
    store(target, pair_lanes(load(even, count), load(odd, count * has_odd)), LANES)


@Kernel
def pack_pairs(source: int, depth_step: int, column_step: int, depth: int, columns: int, panels: int) -> None:
    """Packs a right operand for the microkernel. One of the steps is 1."""
    pairs = (depth + 1) // 2
    if column_step == 1:
        for d in range(0, depth, 2):
            even, odd = source + d * depth_step, source + min(d + 1, depth - 1) * depth_step
            for j in range(0, columns, LINE):
                prefetch(even + ROWS_AHEAD * depth_step + j)
                prefetch(odd + ROWS_AHEAD * depth_step + j)
            for j in range(0, columns, LANES):
                _pair_rows(even + j, odd + j, columns - j, d + 1 < depth, panels + in_panels(d // 2, pairs, j, columns))
        return
    block = local_block()
    for j in range(0, columns, LANES):
        first = panels + in_panels(0, pairs, j, columns)
        width = panels + in_panels(1, pairs, j, columns) - first
        for d in range(0, pairs, LANES):
            for i in range(min(LANES, columns - j)):
                pair_neighbours(source + (j + i) * column_step + 2 * d, depth - 2 * d, 2 * (block + i * LANES))
            transpose_block(block, LANES, columns - j, pairs - d, first + d * width, width)
