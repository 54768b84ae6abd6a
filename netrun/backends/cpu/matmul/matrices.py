"""Chooses how the CPU runs a matrix product: blocked for the microkernel or, with few rows, as dot products."""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, tuned
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Output, Vector, finish, load, splat, stream, total
from netrun.backends.cpu.matmul.gemm import Gemm, launch_product
from netrun.backends.cpu.offset_tables import Grid
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_plain
from netrun.plan import ops

FEW_ROWS = 4  # up to this many, transposing the right operand for the microkernel costs more than it saves
DOT_BLOCK = 256 * LANES  # terms that are summed apart, to keep rounding low


def is_dots(op: ops.MatrixProduct) -> bool:
    return op.rows <= FEW_ROWS and op.transposed_b and not op.transposed_a and op.depth >= 4 * LANES


def b_steps(op: ops.MatrixProduct) -> tuple[int, int]:
    """Along the depth, and along the columns."""
    return (1, op.depth) if op.transposed_b else (op.columns, 1)


@tuned(ops.MatrixProduct, orders=all_plain)
def matrix_product(op: ops.MatrixProduct, binder: Binder) -> Launches:
    if not is_dots(op):
        return launch_matrices(op, binder, b_steps(op))
    (a, b, bias), (each, tasks) = binder.inputs, binder.share(ceil_div(op.columns, 4), 4 * op.depth)
    return [Launch(_dots, _Dots(a, b, bias, binder.output, op.rows, op.depth, op.columns, 4 * each), tasks)]


def launch_matrices(op: ops.MatrixProduct, binder: Binder, steps: tuple[int, int]) -> Launches:
    a, b, bias = binder.inputs
    row_step, depth_step = (1, op.rows) if op.transposed_a else (op.depth, 1)
    a_rows, a_depth = Grid((op.rows,), (row_step,)), Grid((op.depth,), (depth_step,))
    return launch_product(binder, Gemm(a, a_rows, a_depth, b, *steps, op.columns, binder.output, op.columns, bias))


class _Dots(NamedTuple):
    a: int
    b: int
    bias: int
    y: Output
    rows: int
    depth: int
    columns: int
    each: int


@inline
def _store_dot(p: _Dots, row: int, column: int, last: int, sums: Vector) -> None:
    if column <= last:
        finish(p.y, row * p.columns + column, total(sums) + (load(p.bias + column, 1) if p.bias else splat(0)), 1)


@Kernel
def _dots(arguments: int, task: int, _: int) -> None:
    """Four of b's stored rows at a time. They lie a quarter of the task apart, so each is one long stream."""
    p = unpack(_Dots, arguments)
    first, last, apart = task * p.each, min((task + 1) * p.each, p.columns) - 1, p.each // 4
    for j in range(first, min(first + apart, last + 1)):
        b0, b1 = p.b + j * p.depth, p.b + min(j + apart, last) * p.depth
        b2, b3 = p.b + min(j + 2 * apart, last) * p.depth, p.b + min(j + 3 * apart, last) * p.depth
        for row in range(p.rows):
            t0, t1, t2, t3 = splat(0), splat(0), splat(0), splat(0)
            for start in range(0, p.depth, DOT_BLOCK):
                s0, s1, s2, s3 = splat(0), splat(0), splat(0), splat(0)
                for d in range(start, min(start + DOT_BLOCK, p.depth), LANES):
                    count = p.depth - d
                    x = load(p.a + row * p.depth + d, count)
                    s0, s1 = s0 + x * stream(b0 + d, count), s1 + x * stream(b1 + d, count)
                    s2, s3 = s2 + x * stream(b2 + d, count), s3 + x * stream(b3 + d, count)
                t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
            _store_dot(p, row, j, last, t0)
            _store_dot(p, row, j + apart, last, t1)
            _store_dot(p, row, j + 2 * apart, last, t2)
            _store_dot(p, row, j + 3 * apart, last, t3)
