"""Blocks a product for the caches and splits it among threads. The right operand is packed a panel at a time."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, round_up
from netrun.backends.cpu.jit.compiler import Kernel, inline, invoke, unpack
from netrun.backends.cpu.jit.machine import LANES, LINE, PANEL, ROW_UNIT
from netrun.backends.cpu.jit.short import is_mixed
from netrun.backends.cpu.jit.simd import (
    Output,
    Vector,
    entry,
    finish,
    load,
    narrow,
    prefetch,
    splat,
    store,
    transpose_block,
    widen,
)
from netrun.backends.cpu.matmul.bfloat16 import Rounding, depths_per_float, pack_pairs, rounding
from netrun.backends.cpu.matmul.microkernel import Fetching, fetch_evenly, in_panels, microkernel, tile_height
from netrun.backends.cpu.matmul.sparse import MOST, USUAL, Skipping, is_sparse, panels_at_once, skipping, transpose_left
from netrun.backends.cpu.offset_tables import Grid, Offsets, look_up, multiples
from netrun.backends.cpu.thread_pool import Launch
from netrun.plan import symbolic

# A task's blocks of the three operands together stay in the second-level cache.
DEPTH_BLOCK, ROW_BLOCK, RESULT_BLOCK = 512, 288, 80_000
TASK_WORK = 500_000  # the fewest multiplications worth a task
MOST_PACKED = 1 << 21  # floats of a right operand that is packed before the product
MOST_PACKING_ROWS = 2 * ROW_BLOCK  # of a product whose tasks pack it as they go
PACKING_AHEAD = 12  # rows
SPLIT_DEPTH = 512  # the least depth that pays for summing a partial result


@dataclass(frozen=True)
class Gemm:
    """For each group g: y[g * y_group + i * y_row + j] = bias[g * columns + j] + the sum over d of

    a[g * a_group + a_rows[i] + a_depth[d]] * b[g * b_group + d * b_depth + j * b_column].

    One of b_depth and b_column is 1, unless `launch_packing` has made b; then both are 0.
    """

    a: int
    a_rows: Grid
    a_depth: Grid
    b: int
    b_depth: int
    b_column: int
    columns: int
    y: Output
    y_row: int
    bias: int = 0
    groups: int = 1
    a_group: int = 0
    b_group: int = 0
    y_group: int = 0
    paired: bool = False  # whether a is stored in bfloat16; its places and its depth then count pairs
    sums: Output | None = None  # takes the sums of b's columns, which lie side by side, as tasks pack them


class _Blocks(NamedTuple):
    multiply: int
    pack: int
    together: int  # depths in each float of the packed operand
    a: int
    a_rows: Offsets
    a_depth: Offsets
    a_group: int
    b: int
    b_depth: int
    b_column: int
    b_group: int
    bias: int
    sums: int  # for each split
    y: Output
    y_rows: int  # for one block
    y_row: int
    y_group: int
    y_split: int
    rows: int
    depth: int
    columns: int
    groups: int
    row_block: int
    depth_block: int
    column_block: int
    split_depth: int
    panel_room: int
    fetching: Fetching
    rounding: Rounding
    skipping: Skipping


def launch_product(binder: Binder, p: Gemm, may_split: bool = True) -> Launches:
    """`may_split` lets tasks share the depth, which needs the groups to fill y without gaps."""
    rows, depth = p.a_rows.points, p.a_depth.points
    together = 1 if p.paired else depths_per_float(binder.bfloat16, depth, p.columns, not p.b_column)
    b_size, mixed = packed_size(together, depth, p.columns), is_mixed(p.y.address, p.y.addend)
    variant = together + p.paired, mixed
    if (
        p.b_column
        and rows > MOST_PACKING_ROWS
        and p.groups * b_size <= MOST_PACKED
        and (p.groups == 1 or p.b_group == p.columns * p.b_column)
    ):
        packed = binder.temporary(p.groups * b_size)  # once, and not in the tasks of every block of rows
        yield launch_packing(together, p.b, p.b_depth, p.b_column, depth, p.columns, p.groups, packed)
        p = replace(p, b=packed, b_depth=0, b_column=0, b_group=b_size)
    may_split = may_split and not (p.y.slopes or mixed)
    if not p.b_column and depth * min(rows, ROW_BLOCK) <= DEPTH_BLOCK * ROW_BLOCK * 2:
        row_block, column_block, split_depth = *_divide_packed(rows, depth, p.columns, p.groups, binder.threads), depth
    else:
        row_block, column_block, split_depth = _divide(rows, depth, p.columns, p.groups, binder.threads, may_split)
    split_depth = round_up(split_depth, together)
    # A block's sums pass to the next through y, which must not round them.
    depth_block = round_up(ceil_div(split_depth, 1 if mixed else ceil_div(split_depth, _deepest(p))), LINE)
    splits, size = ceil_div(depth, split_depth), p.groups * rows * p.columns
    y = Output(binder.temporary(splits * size)) if splits > 1 else p.y
    lines = ceil_div(min(p.columns, PANEL), LINE)
    if not p.b_column:
        fetching = fetch_evenly(binder, min(rows, row_block), depth_block << p.paired, p.columns, variant[0])
    elif p.b_column == 1:
        fetching = Fetching(multiples(binder, depth_block, p.b_depth), LINE, lines)
    else:
        table = Grid((LINE, depth_block // LINE), (p.b_column, LINE)).table(binder)
        fetching = Fetching(table, LINE * p.b_column, lines)
    panel_room = depth_block * PANEL * MOST if p.b_column else 0
    used, grids, copying = round_up(panel_room + 2 * (depth_block + row_block), LINE), [p.a_rows, p.a_depth], Rounding()
    block = min(rows, row_block), ceil_div(min(depth, depth_block), together), min(p.columns, column_block)
    if together > 1:
        copying, grids[0], grids[1], used = rounding(binder, p.a_rows, p.a_depth, block[:2], used)
    binder.need_scratch(used)
    left = p.a, p.a_rows.offsets(binder), p.a_depth.offsets(binder), p.a_group
    sums = binder.temporary(splits * p.groups * p.columns) if p.sums else 0
    right = p.b, p.b_depth, p.b_column, p.b_group, p.bias, sums
    result = y, multiples(binder, row_block, p.y_row), p.y_row, p.y_group, size
    sizes = rows, depth, p.columns, p.groups, row_block, depth_block, column_block, split_depth
    methods = panel_room, fetching, copying, skipping(binder, grids[0], grids[1], block, used, variant)
    blocks = _Blocks(
        microkernel(*variant).address, _packer(together).address, together, *(left + right + result + sizes + methods)
    )
    yield Launch(_product, blocks, splits * p.groups * ceil_div(rows, row_block) * ceil_div(p.columns, column_block))
    if splits > 1:
        yield launch_total(binder, y.address, splits, size, p.y)
    if p.sums:
        yield launch_total(binder, sums, splits, p.groups * p.columns, p.sums)


def _deepest(p: Gemm) -> int:
    if p.b_column == 1 and p.a_rows.points <= ROW_UNIT // 2:
        return LINE  # b is read once and is all the work, so few enough of its rows are in flight to stream
    return DEPTH_BLOCK if p.a_depth.first_step == 1 else DEPTH_BLOCK // 2  # a strided row takes more cache


@symbolic.step
def _divide(rows: int, depth: int, columns: int, groups: int, threads: int, may_split: bool) -> tuple[int, int, int]:
    """The rows, columns and depth of one task."""
    row_units, panels = ceil_div(rows, ROW_UNIT), ceil_div(columns, PANEL)
    row_blocks, splits = ceil_div(rows, ROW_BLOCK), 1
    column_blocks = min(panels, ceil_div(ceil_div(rows, row_blocks) * columns, RESULT_BLOCK))
    wanted = min(_tasks_for(threads), ceil_div(groups * rows * depth * round_up(columns, LANES), TASK_WORK))

    def lacking() -> int:
        return ceil_div(wanted, groups * row_blocks * column_blocks * splits)

    if threads > 1:
        splits = max(1, min(lacking(), depth // SPLIT_DEPTH)) if may_split else 1
        while lacking() > 1 and (row_blocks < row_units or column_blocks < panels):  # squares pack the least
            wide = columns * row_blocks > rows * column_blocks and 2 * column_blocks * USUAL <= panels
            if wide or row_blocks >= row_units:
                column_blocks = min(panels, 2 * column_blocks)
            else:
                row_blocks = min(row_units, 2 * row_blocks)
    return _rows_in_block(rows, row_blocks, columns), _columns_in_block(panels, column_blocks), ceil_div(depth, splits)


def _tasks_for(threads: int) -> int:
    """Enough to even out the threads' loads. Each further task packs or fetches an operand once more."""
    return max(8, 2 * threads) if threads > 1 else 1


def _rows_in_block(rows: int, blocks: int, columns: int) -> int:
    """Whole tiles, unless that would leave some threads without a block."""
    even = ceil_div(rows, blocks)
    whole = round_up(even, tile_height(columns))
    return whole if whole * (blocks - 1) < rows or even < tile_height(columns) else even


def _columns_in_block(panels: int, blocks: int) -> int:
    even = ceil_div(panels, blocks)
    whole = round_up(even, USUAL)
    return PANEL * (whole if whole * (blocks - 1) < panels else even)


@symbolic.step
def _divide_packed(rows: int, depth: int, columns: int, groups: int, threads: int) -> tuple[int, int]:
    """With nothing to pack, tasks can be small. A thread's tasks read the rows that it wrote in the layer before."""
    panels = ceil_div(columns, PANEL)
    row_blocks = ceil_div(rows, max(ROW_BLOCK // 2, min(ROW_BLOCK, DEPTH_BLOCK * ROW_BLOCK // depth)))
    wanted = min(_tasks_for(threads), max(groups * rows * depth * round_up(columns, LANES) // TASK_WORK, 1))
    wanted = wanted // threads * threads or wanted
    column_blocks = 1 if rows > columns else min(ceil_div(panels, USUAL), ceil_div(wanted, groups * row_blocks))
    if (pieces := groups * column_blocks) * row_blocks < wanted or rows > columns:
        row_blocks = round_up(max(row_blocks, wanted // pieces), min(threads, wanted) // math.gcd(pieces, threads) or 1)
    return _rows_in_block(rows, row_blocks, columns), _columns_in_block(panels, column_blocks)


def _packer(together: int) -> Kernel:
    return _pack_floats if together == 1 else pack_pairs


@Kernel
def _pack_floats(source: int, depth_step: int, column_step: int, depth: int, columns: int, panels: int) -> None:
    if column_step == 1:
        for d in range(depth):
            for j in range(0, columns, LINE):
                prefetch(source + (d + PACKING_AHEAD) * depth_step + j)
            for j in range(0, columns, LANES):
                store(panels + in_panels(d, depth, j, columns), load(source + d * depth_step + j, columns - j), LANES)
    else:
        for j in range(0, columns, LANES):
            first = panels + in_panels(0, depth, j, columns)
            width = panels + in_panels(1, depth, j, columns) - first
            for d in range(0, depth, LANES):
                transpose_block(
                    source + j * column_step + d, column_step, columns - j, depth - d, first + d * width, width
                )


@inline
def shifted(operand: int, distance: int) -> int:
    """An optional operand's address, moved if it is there."""
    return operand + distance if operand else 0


@inline
def group_and_block(task: int, groups: int, blocks: int, columns: int) -> tuple[int, int]:
    """Narrow groups take turns on each block of pixels, whose channels then come from memory together."""
    return (task % groups, task // groups) if columns <= PANEL else (task // blocks, task % blocks)


@inline
def _add_rows(first: int, rows: int, step: int, columns: int, total: int, resuming: bool) -> None:
    for j in range(0, columns, LANES):
        earlier = load(total + j, columns - j) if resuming else splat(0)
        store(total + j, earlier + sum_of_parts(first + j, rows, step, columns - j), columns - j)


@Kernel
def _product(arguments: int, task: int, scratch: int) -> None:
    p = unpack(_Blocks, arguments)
    task, column_block = divmod(task, -(-p.columns // p.column_block))
    split, task = divmod(task, p.groups * -(-p.rows // p.row_block))
    group, row_block = group_and_block(task, p.groups, -(-p.rows // p.row_block), p.columns)
    row, left, top = row_block * p.row_block, column_block * p.column_block, split * p.split_depth
    rows = min(p.row_block, p.rows - row)
    right, bottom = min(left + p.column_block, p.columns), min(top + p.split_depth, p.depth)
    a, b = p.a + group * p.a_group, p.b + group * p.b_group
    room, r, s = scratch + p.panel_room, p.rounding, p.skipping
    halving = p.together - 1
    packed_depth = (p.depth + halving) >> halving
    a_rows = look_up(p.a_rows, row, rows, room + 2 * p.depth_block)
    for d in range(top, bottom, p.depth_block):
        depth = min(p.depth_block, bottom - d)
        operand, first_row, start = (a, a_rows, rows, look_up(p.a_depth, d, depth, room), depth), row, d
        if r.kernel:
            invoke(r.kernel, (*operand, row, d, r.run, scratch + r.copy, r.step))
            operand, first_row, start = (scratch + r.copy, r.rows, rows, r.depth, (depth + 1) // 2), 0, 0
        marked, deep = operand, operand[4]
        skips = s.mark != 0 and panels_at_once(right - left) > 0 and is_sparse(*operand)
        if skips:
            run = s.run
            if s.copy:
                transpose_left(operand, first_row, s.run, scratch + s.copy, entry(s.copy_rows + 1))
                marked, start, run = (scratch + s.copy, s.copy_rows, rows, s.counting, deep), 0, deep
            invoke(s.mark, (*marked, start, run, (scratch + s.marks) // 2))
        j = left
        while j < right:
            panels = panels_at_once(right - j) if skips else 0
            columns, panel, step = min(max(panels, 1) * PANEL, right - j), scratch, deep * PANEL
            next_d, next_j = (d, j + columns) if j + columns < right else (d + depth, left)
            if p.b_column:
                source = b + d * p.b_depth + j * p.b_column
                invoke(p.pack, (source, p.b_depth, p.b_column, depth, columns, panel))
                if p.sums and not row:
                    total = p.sums + (split * p.groups + group) * p.columns + j
                    _add_rows(source, depth, p.b_depth, columns, total, d > top)
                ahead = b + next_d * p.b_depth + next_j * p.b_column if next_d < bottom else 0
            else:
                if next_d == bottom:  # this thread's next task, most likely
                    next_d, next_j = top, right if right < p.columns else 0
                panel, step = b + in_panels(d >> halving, packed_depth, j, p.columns), packed_depth * PANEL
                ahead = b + in_panels(next_d >> halving, packed_depth, next_j, p.columns)
            at = split * p.y_split + group * p.y_group + row * p.y_row + j
            y, last = p.y.address + at, d + depth == bottom
            bias = shifted(p.bias, group * p.columns + j) if d + depth == p.depth else 0
            addend = shifted(p.y.addend, at) if d == top else y
            relu, gate = p.y.relu if last else 0, shifted(p.y.gate, at) if last else 0
            slopes = shifted(p.y.slopes, group * p.columns + j) if last else 0
            rest = (panel, columns, bias, p.y_rows, y, addend, relu, gate, slopes)
            if panels:
                places = (panel if p.b_column else ahead, step, (scratch + s.marks) // 2, scratch + s.sums)
                invoke(s.multiply, marked + rest + places)
            else:
                invoke(p.multiply, (*operand, *rest, ahead, *p.fetching[:]))
            j += columns


class _Packing(NamedTuple):
    pack: int
    b: int
    b_depth: int
    b_column: int
    packed: int
    depth: int
    packed_depth: int
    columns: int


def packed_size(together: int, depth: int, columns: int) -> int:
    """Of one group of a right operand, in floats."""
    return ceil_div(depth, together) * round_up(columns, LANES)


def launch_packing(
    together: int, b: int, b_depth: int, b_column: int, depth: int, columns: int, groups: int, packed: int
) -> Launch:
    """The groups' columns follow one another in b."""
    p = _Packing(_packer(together).address, b, b_depth, b_column, packed, depth, ceil_div(depth, together), columns)
    return Launch(_pack, p, groups * ceil_div(columns, PANEL))


@Kernel
def _pack(arguments: int, task: int, _: int) -> None:
    p = unpack(_Packing, arguments)
    group, panel = divmod(task, -(-p.columns // PANEL))
    left, width = panel * PANEL, -(-p.columns // LANES) * LANES
    source, target = p.b + (group * p.columns + left) * p.b_column, p.packed + (group * width + left) * p.packed_depth
    invoke(p.pack, (source, p.b_depth, p.b_column, p.depth, min(PANEL, p.columns - left), target))


class _Parts(NamedTuple):
    first: int
    parts: int
    size: int
    y: Output
    each: int


def launch_total(binder: Binder, parts: int, count: int, size: int, y: Output) -> Launch:
    """y = the sum of `count` arrays of `size` floats that follow one another."""
    each, tasks = binder.share(ceil_div(size, LINE), LINE * count)
    return Launch(_total, _Parts(parts, count, size, y, each * LINE), tasks)


@inline
def sum_of_parts(first: int, parts: int, step: int, count: int) -> Vector:
    """The sum of vectors that lie `step` apart, rounded once."""
    total = widen(splat(0))
    for part in range(parts):
        total += widen(load(first + part * step, count))
    return narrow(total)


@Kernel
def _total(arguments: int, task: int, _: int) -> None:
    p = unpack(_Parts, arguments)
    for i in range(task * p.each, min((task + 1) * p.each, p.size), LANES):
        finish(p.y, i, sum_of_parts(p.first + i, p.parts, p.size, p.size - i), p.size - i)
