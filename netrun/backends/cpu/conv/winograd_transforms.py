"""Winograd's transforms: their matrices, and the primitives that apply one to both sides of a square of vectors.

F(m, r) computes m x m outputs of an r x r filter from (m + r - 1)**2 products:
y = A' [(G g G') * (B' d B)] A. The matrices come from evaluating polynomials at a few points (Toom-Cook).
"""

import functools
from collections.abc import Callable

import numpy as np
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit import epilogue, short
from netrun.backends.cpu.jit.codegen import AS_GIVEN, I64, INT, LITERAL, Builder, Register, primitive

DATA, FILTER, RESULT = range(3)  # which matrix: B', G or A

PLANE_AHEAD = 64  # floats; the planes are too many streams for the hardware to prefetch

# By m + r - 1; infinity is the last point. Opposite points share work, and reciprocal ones keep rounding low.
_POINTS = {
    4: (1, -1, 0),
    5: (2 / 3, -2 / 3, 3 / 2, -3 / 2),
    6: (2 / 3, -2 / 3, 3 / 2, -3 / 2, 0),
    7: (1, -1, 1 / 2, -1 / 2, 2, -2),
    8: (1, -1, 1 / 2, -1 / 2, 2, -2, 0),
}


@functools.cache
def matrix(which: int, m: int, r: int) -> NDArray[np.floating]:
    """Each has a row per point."""
    points = np.array(_POINTS[m + r - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    if which == DATA:
        return np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]])
    size = r if which == FILTER else m
    powers = np.vander(points, size, increasing=True)
    if which == FILTER:
        powers /= np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])[:, None]
    return np.vstack([powers, np.eye(size)[-1]])


def _stages(full: NDArray[np.floating]) -> list[NDArray[np.floating]]:
    """Two sparser factors: the even and odd halves of the rows for opposite points, then their sums and differences."""
    butterfly = np.eye(len(full))
    for pair in range(0, len(full) - 2, 2):
        butterfly[pair : pair + 2, pair : pair + 2] = [[1, 1], [1, -1]]
    return [np.linalg.solve(butterfly, full).round(12), butterfly]


def _apply(builder: Builder, stages: list[NDArray[np.floating]], vectors: list[Register]) -> list[Register]:
    def combine(row: NDArray[np.floating]) -> Register:
        total = None
        for weight, vector in sorted(zip(row, vectors, strict=True), key=lambda term: term[0] != 1):
            if not weight:
                continue
            if total is None:
                total = vector if weight == 1 else builder.fmul(c.constant(weight), vector)
            elif abs(weight) == 1:
                total = (builder.fadd if weight > 0 else builder.fsub)(total, vector)
            else:
                total = c.fma(builder, c.constant(weight), vector, total)
        return c.ZEROS if total is None else total

    for stage in stages:
        vectors = [combine(row) for row in stage]
    return vectors


def _both_sides(
    builder: Builder,
    stages: list[NDArray[np.floating]],
    read_row: Callable[[Register], list[Register]],
    write_column: Callable[[Register, list[Register]], None],
    columns: Register,
) -> None:
    size, result_size = stages[0].shape[1], len(stages[-1])
    between = cgutils.alloca_once(builder, c.FLOATS, size * result_size)
    with cgutils.for_range(builder, I64(size)) as row:
        for j, vector in enumerate(_apply(builder, stages, read_row(row.index))):
            builder.store(vector, builder.gep(between, [c.offset(builder, row.index, j * size)]))
    with cgutils.for_range(builder, columns) as column:
        vectors = [
            builder.load(builder.gep(between, [c.offset(builder, I64(i), column.index, size)])) for i in range(size)
        ]
        write_column(column.index, _apply(builder, stages, vectors))


@primitive(types.void, LITERAL, LITERAL, LITERAL, LITERAL, AS_GIVEN, AS_GIVEN, INT, INT, INT)
def expand(
    builder: Builder,
    which: int,
    m: int,
    r: int,
    mixed: int,
    source: Register,
    inside: Register,
    count: Register,
    target: Register,
    plane: Register,
) -> None:
    """Transform the square at `source` (address, row step, column step) into one vector in each of the planes.

    Only its part `inside` (top, bottom, left, right) is read, and only `count` lanes of that; the rest counts as zero.
    """
    stages = _stages(matrix(which, m, r))
    points, size = stages[0].shape
    start, row_step, column_step = source
    top, bottom, left, right = inside

    def lanes(index: Register, low: Register, high: Register, count: Register) -> Register:
        within = builder.and_(builder.icmp_signed(">=", index, low), builder.icmp_signed("<", index, high))
        return builder.select(within, count, I64(0))

    def read_row(i: Register) -> list[Register]:
        slots = [cgutils.alloca_once_value(builder, c.ZEROS) for _ in range(size)]
        with builder.if_then(c.is_set(builder, lanes(i, top, bottom, count))):
            places = [c.offset(builder, c.offset(builder, start, i, row_step), j, column_step) for j in range(size)]
            for is_short in short.either(builder, mixed, start):
                for j, (at, slot) in enumerate(zip(places, slots, strict=True)):
                    builder.store(short.load(builder, is_short, at, lanes(I64(j), left, right, count)), slot)
            for j, at in enumerate(places):
                if which == FILTER:
                    c.prefetch(builder, c.offset(builder, at, PLANE_AHEAD))
                elif j >= size - m:  # what the next tile does not share with this one
                    c.prefetch(builder, short.to_fetch(builder, mixed, c.offset(builder, at, m, column_step)))
        return [builder.load(slot) for slot in slots]

    def write_column(j: Register, vectors: list[Register]) -> None:
        for i, vector in enumerate(vectors):
            at = c.offset(builder, target, c.offset(builder, j, i * points), plane)
            c.store(builder, at, vector)
            c.prefetch(builder, c.offset(builder, at, PLANE_AHEAD))

    _both_sides(builder, stages, read_row, write_column, I64(points))


@primitive(types.void, LITERAL, LITERAL, LITERAL, LITERAL, INT, INT, INT, INT, AS_GIVEN, AS_GIVEN, INT)
def contract(
    builder: Builder,
    which: int,
    m: int,
    r: int,
    mixed: int,
    source: Register,
    plane: Register,
    bias: Register,
    channel: Register,
    output: Register,
    square: Register,
    count: Register,
) -> None:
    """The transpose of `expand`, plus the bias if there is one, into `count` channels of an Output.

    `square` is (place, row step, column step, rows, columns); the last two may cut the square short.
    """
    stages = [stage.T for stage in reversed(_stages(matrix(which, m, r)))]
    points = len(stages[0])
    place, row_step, column_step, rows, columns = square
    ahead = builder.mul(I64(m), column_step) if which == RESULT else I64(PLANE_AHEAD)
    shift = c.load_optional(builder, bias, channel, count) if which == RESULT else None

    def read_row(i: Register) -> list[Register]:
        addresses = [c.offset(builder, source, c.offset(builder, I64(j), i, points), plane) for j in range(points)]
        for at in addresses:
            c.prefetch(builder, c.offset(builder, at, PLANE_AHEAD))
        return [c.load(builder, at) for at in addresses]

    def write_column(j: Register, vectors: list[Register]) -> None:
        top = c.offset(builder, place, j, column_step)
        for i, vector in enumerate(vectors):
            with builder.if_then(builder.icmp_signed("<", I64(i), rows)):
                value = vector if shift is None else builder.fadd(vector, shift)
                at = c.offset(builder, top, i, row_step)
                epilogue.store_finished(
                    builder, output, [(at, value, count)], [channel] if which == RESULT else (), mixed
                )
                epilogue.prefetch_output(builder, output, [builder.add(at, ahead)], mixed)

    _both_sides(builder, stages, read_row, write_column, columns)
