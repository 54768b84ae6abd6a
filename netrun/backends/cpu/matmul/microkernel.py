"""The register-tiled product that every convolution and matrix product comes down to.

Its left operand is gathered: element (i, d) lies at `a + a_rows[i] + a_depth[d]`. With the right two tables that
is a matrix, its transpose, or the windows of an image, and nothing is copied.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from netrun.backends.cpu.binding import Binder, ceil_div, round_up
from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit import epilogue
from netrun.backends.cpu.jit.codegen import AS_GIVEN, I64, LITERAL, Builder, Register, primitive
from netrun.backends.cpu.jit.compiler import Kernel, inline
from netrun.backends.cpu.jit.machine import LANES, LINE, PANEL, TILE_ROWS
from netrun.backends.cpu.jit.pairs import multiply_add
from netrun.backends.cpu.offset_tables import Table, shared

# The last few rows of a wide product take lower tiles, which still have enough sums to keep the processor busy.
TAIL_ROWS = 8 // len(TILE_ROWS)
MOST_TAIL_ROWS = (TILE_ROWS[-1] - 1) // TAIL_ROWS * TAIL_ROWS
FETCHES_PER_LINE = 4  # at most; each takes two loads, for which a narrow tile has no time


def rows_computed(rows: int, columns: int = PANEL) -> int:
    height = tile_height(columns)
    rest = rows % height
    return rows - rest + round_up(rest, TAIL_ROWS if rest <= MOST_TAIL_ROWS and columns > PANEL - LANES else height)


def tile_height(columns: int) -> int:
    """The rows in a tile, for the most part, in a product this wide."""
    return TILE_ROWS[ceil_div(min(columns, PANEL), LANES) - 1]


@inline
def in_panels(row: int, rows: int, column: int, columns: int) -> int:
    """Where a vector lies in a packed matrix."""
    left = column // PANEL * PANEL
    return left * rows + row * min(PANEL, -(-(columns - left) // LANES) * LANES) + column - left


class Fetching(NamedTuple):
    """The last three arguments of `multiply`."""

    table: int
    step: int
    tiles: int


def fetch_evenly(binder: Binder, rows: int, depth: int, columns: int, together: int = 1) -> Fetching:
    """Fetches the next packed panel at a steady rate throughout this one's product, as memory is no faster."""
    width, tiles = round_up(min(columns, PANEL), LANES) // together, ceil_div(rows, tile_height(columns))
    tiles = min(tiles, ceil_div(width * FETCHES_PER_LINE, LINE))
    return Fetching(
        binder.keep(_spread(depth, min(LINE, width / tiles))), depth * min(LINE * tiles, width) // tiles, tiles
    )


@shared
def _spread(count: int, step: float) -> Table:
    return (np.arange(count) * step).astype(np.int64)


@functools.cache
def microkernel(together: int, mixed: int) -> Kernel:
    """For operands that have this many depths in each float: 1, or 2 in bfloat16. For `mixed`, see jit/short.py."""

    def multiply(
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
        ahead_depth: int,
        ahead_step: int,
        ahead_tiles: int,
    ) -> None:
        """y = a @ b + bias, through the epilogue, for at most PANEL columns. Row i of y is at `y + y_rows[i]`.

        b is packed: its rows follow one another, each as long as `columns` rounded up to whole vectors.
        Meanwhile the first `ahead_tiles` tiles t fetch the lines at `ahead + t * ahead_step + ahead_depth[d]`.
        """
        _tiles(
            together,
            mixed,
            (a, a_rows, rows, a_depth, depth),
            (b, columns, bias),
            (y_rows, y, addend, relu, gate, slopes),
            (ahead, ahead_depth, ahead_step, ahead_tiles),
        )

    return Kernel(multiply, f"{together}{mixed}")


@primitive(types.void, LITERAL, LITERAL, AS_GIVEN, AS_GIVEN, AS_GIVEN, AS_GIVEN)
def _tiles(
    builder: Builder, together: int, mixed: int, left: Register, right: Register, result: Register, upcoming: Register
) -> None:
    rows, columns = left[2], right[1]
    operands = left, right, result, upcoming
    width = builder.sdiv(builder.add(columns, I64(LANES - 1)), I64(LANES))
    for vectors, height in enumerate(TILE_ROWS, 1):
        with builder.if_then(builder.icmp_signed("==", width, I64(vectors))):
            stop, widest = rows, vectors == len(TILE_ROWS)
            if widest:
                rest = builder.srem(rows, I64(height))
                stop = builder.select(
                    builder.icmp_signed("<=", rest, I64(MOST_TAIL_ROWS)), builder.sub(rows, rest), rows
                )
            with cgutils.for_range_slice(builder, I64(0), stop, I64(height)) as (first, tile):
                _tile(builder, together, mixed, height, vectors, first, tile, *operands)
            if widest:
                with cgutils.for_range_slice(builder, stop, rows, I64(TAIL_ROWS)) as (first, _):
                    _tile(
                        builder, together, mixed, TAIL_ROWS, vectors, first, builder.sdiv(first, I64(height)), *operands
                    )


def _tile(
    builder: Builder,
    together: int,
    mixed: int,
    height: int,
    vectors: int,
    first: Register,
    tile: Register,
    left: Register,
    right: Register,
    result: Register,
    upcoming: Register,
) -> None:
    a, a_rows, rows, a_depth, depth = left
    b, columns, bias = right
    y_rows, *output = result
    ahead, ahead_depth, ahead_step, ahead_tiles = upcoming

    # Past the last row, a tile repeats that row, and stores the same result twice.
    last = builder.sub(rows, I64(1))
    numbers = [c.smaller(builder, builder.add(first, I64(i)), last) for i in range(height)]
    sources = [c.pointer(builder, builder.add(a, c.entry(builder, builder.add(a_rows, i)))) for i in numbers]
    counts = [None] * (vectors - 1) + [builder.sub(columns, I64((vectors - 1) * LANES))]

    def places() -> list[Register]:
        return [c.entry(builder, builder.add(y_rows, i)) for i in numbers]

    lines = range(0, vectors * LANES, LINE)
    epilogue.prefetch_output(
        builder, output, [c.offset(builder, place, line) for place in places() for line in lines], mixed
    )

    sums = [[cgutils.alloca_once_value(builder, c.ZEROS) for _ in range(vectors)] for _ in range(height)]

    def accumulate(fetching: bool) -> None:
        with cgutils.for_range(builder, depth) as loop:
            d = loop.index
            for i in range(together * fetching):
                line = c.entry(builder, c.offset(builder, c.offset(builder, ahead_depth, i), d, together))
                c.prefetch(builder, builder.add(c.offset(builder, ahead, tile, ahead_step), line))
            b_row = c.offset(builder, b, d, vectors * LANES)
            factors = [c.load(builder, c.offset(builder, b_row, j * LANES)) for j in range(vectors)]
            along = c.entry(builder, builder.add(a_depth, d))
            for source, row in zip(sources, sums, strict=True):
                x = c.broadcast(builder, builder.load(builder.gep(source, [along])))
                for factor, total in zip(factors, row, strict=True):
                    builder.store(multiply_add(builder, together, x, factor, builder.load(total)), total)

    early = builder.icmp_signed("<", tile, ahead_tiles)
    with builder.if_else(builder.and_(early, c.is_set(builder, ahead))) as (fetching, plain):
        with fetching:
            accumulate(fetching=True)
        with plain:
            accumulate(fetching=False)

    epilogue.store_sums(builder, output, bias, list(zip(places(), sums, strict=True)), counts, mixed)
