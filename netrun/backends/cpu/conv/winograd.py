"""Convolution by Winograd's method, in all three passes.

An image is cut into tiles of m x m outputs. A task transforms a block of tiles into one matrix per point ("plane"),
multiplies the planes, and transforms the result back, while all of that is in its caches.
"""

import functools
import itertools
import math
from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, ceil_div, round_up
from netrun.backends.cpu.conv.geometry import Geometry
from netrun.backends.cpu.conv.winograd_transforms import DATA, FILTER, RESULT, contract, expand
from netrun.backends.cpu.jit.compiler import Kernel, inline, invoke, specialized, unpack
from netrun.backends.cpu.jit.machine import LANES, LINE, PANEL
from netrun.backends.cpu.jit.short import is_mixed
from netrun.backends.cpu.jit.simd import Output, entry, transpose_block
from netrun.backends.cpu.matmul.bfloat16 import depths_per_float
from netrun.backends.cpu.matmul.gemm import group_and_block, launch_total
from netrun.backends.cpu.matmul.microkernel import (
    Fetching,
    fetch_evenly,
    in_panels,
    microkernel,
    rows_computed,
    tile_height,
)
from netrun.backends.cpu.offset_tables import multiples
from netrun.backends.cpu.thread_pool import Launch
from netrun.plan import symbolic

TILES = {3: (2, 3, 4, 5, 6), 5: (2, 3, 4)}  # the choices of m, by kernel size

# The cost model's prices per vector of a plane, in vector multiplications.
TILE_COST, FILTER_COST = 12, 40
STREAM_COST = 15  # of packed filters, which arrive from memory during the products
NEAR_FILTERS = 400_000  # floats; fewer stay in a near cache, and cost less to stream
BFLOAT16_GAIN = 2

# A small block of tiles stays in the second-level cache. Filters too large for the third need a larger block to pay
# for streaming them past it, and so do the sums of a weight gradient.
SMALL_BLOCK, LARGE_BLOCK = 24, 96
CACHED_FILTERS = 4_500_000  # floats
GRADIENT_CHANNELS = 256  # of each kind, at most, in one task


@symbolic.by_example
def best_tile(g: Geometry, bfloat16: bool, packed: bool = False) -> int:
    """The cheapest m, or 0 if the direct method is cheaper or the only one that applies.

    Only the direct method works in bfloat16, whose rounding the transforms would magnify.
    """
    w = g.windows
    if w.stride != (1, 1) or w.dilation != (1, 1) or w.kernel[0] != w.kernel[1] or g.is_stencil:
        return 0
    r, inputs, outputs = w.kernel[0], g.group_inputs, g.group_outputs
    gain = 1 if depths_per_float(bfloat16, w.taps * inputs, outputs, packed) == 1 else BFLOAT16_GAIN

    def cost(m: int) -> float:
        rows = rows_computed(_tile_count(g, m) if m else g.images * math.prod(w.outputs))
        passes = math.hypot(rows, STREAM_COST) if packed else rows + FILTER_COST * bool(m)
        plane = _plane_cost(rows * bool(m), passes, inputs, outputs)
        return (m + r - 1) ** 2 * plane if m else w.taps * plane / gain

    return min((0, *TILES.get(r, ())), key=cost)


def _plane_cost(tiles: int, passes: float, inputs: int, outputs: int) -> float:
    """To transform these tiles there and back, and to multiply this many rows by the filters."""
    output_vectors = ceil_div(outputs, LANES)
    return passes * inputs * output_vectors + tiles * TILE_COST * (ceil_div(inputs, LANES) + output_vectors)


def _tile_count(g: Geometry, m: int) -> int:
    return g.images * math.prod(ceil_div(side, m) for side in g.windows.outputs)


class _Image(NamedTuple):
    """A batch of channels-last images, and how the tiles lie on it."""

    address: int
    height: int
    width: int
    step: int  # between pixels
    pad_top: int
    pad_left: int
    tiles_down: int
    tiles_across: int


def _images(g: Geometry, m: int, x: int, y: int) -> tuple[_Image, _Image]:
    w = g.windows
    down, across = (ceil_div(side, m) for side in w.outputs)
    return (
        _Image(x, w.inputs[0], w.inputs[1], g.x_step, w.pad[0], w.pad[1], down, across),
        _Image(y, w.outputs[0], w.outputs[1], g.y_step, 0, 0, down, across),
    )


def _plane(floats: int) -> int:
    """An odd number of cache lines, which spreads the planes over the cache's sets."""
    return (ceil_div(floats, LINE) | 1) * LINE


@inline
def _locate(image: _Image, m: int, tile: int) -> tuple[int, int, int]:
    """The offset, row and column of a tile's first pixel."""
    rest, across = divmod(tile, image.tiles_across)
    number, down = divmod(rest, image.tiles_down)
    top, left = down * m - image.pad_top, across * m - image.pad_left
    return ((number * image.height + top) * image.width + left) * image.step, top, left


@specialized
def _expand_tiles(
    which: int,
    m: int,
    r: int,
    mixed: int,
    image: _Image,
    block: tuple[int, int, int, int],
    planes: int,
    plane: int,
    step: int,
) -> None:
    """Transform a block (first tile, tiles, first channel, channels), into rows `step` apart or else into panels."""
    first, tiles, channel, channels = block
    for t in range(tiles):
        at, top, left = _locate(image, m, first + t)
        inside = (-top, image.height - top, -left, image.width - left)
        for c in range(0, channels, LANES):
            source = (image.address + at + channel + c, image.width * image.step, image.step)
            target = planes + (t * step + c if step else in_panels(t, tiles, c, channels))
            expand(which, m, r, mixed, source, inside, channels - c, target, plane)


class _Filters(NamedTuple):
    weights: int
    flipped: int  # whether to make those of the input gradient, with inputs and outputs exchanged
    stored_inputs: int
    stored_outputs: int
    inputs: int
    outputs: int
    planes: int
    plane: int


class _Forward(NamedTuple):
    multiply: int
    x: _Image
    y: _Image
    output: Output
    bias: int
    filters: int
    filter_plane: int
    groups: int
    inputs: int
    outputs: int
    tiles: int
    tile_block: int
    output_block: int
    plane: int
    x_step: int
    x_rows: int
    y_step: int
    y_rows: int
    counting: int
    fetching: Fetching


def filter_size(g: Geometry, m: int) -> int:
    return g.groups * (m + g.windows.kernel[0] - 1) ** 2 * _filter_plane(g.group_inputs, g.group_outputs)


def _filter_plane(inputs: int, outputs: int) -> int:
    return _plane(inputs * round_up(outputs, LANES))


def launch_filters(
    m: int, r: int, groups: int, inputs: int, outputs: int, weights: int, filters: int, flipped: bool = False
) -> Launch:
    """`inputs` and `outputs` are a group's."""
    stored = (outputs, groups * inputs) if flipped else (inputs, groups * outputs)
    arguments = _Filters(weights, flipped, *stored, inputs, outputs, filters, _filter_plane(inputs, outputs))
    return Launch(_filter_kernel(m, r), arguments, groups * ceil_div(outputs, PANEL) * ceil_div(inputs, LINE))


def forward(
    binder: Binder, g: Geometry, m: int, x: int, weights: int, bias: int, y: Output, flipped: bool = False
) -> Launches:
    filters = binder.temporary(filter_size(g, m))
    yield launch_filters(m, g.windows.kernel[0], g.groups, g.group_inputs, g.group_outputs, weights, filters, flipped)
    yield launch_filtering(binder, g, m, x, filters, bias, y)


def launch_filtering(binder: Binder, g: Geometry, m: int, x: int, filters: int, bias: int, y: Output) -> Launch:
    r, inputs, outputs, tiles = g.windows.kernel[0], g.group_inputs, g.group_outputs, _tile_count(g, m)
    planes, filter_plane = (m + r - 1) ** 2, _filter_plane(inputs, outputs)
    x_step = _plane(inputs) if inputs >= 8 * LINE else round_up(inputs, LANES)
    tile_block, output_block = _divide(tiles, planes * filter_plane, g.groups, inputs, outputs, binder.threads)
    y_step = min(output_block, round_up(outputs, LANES))
    y_step = _plane(y_step) if y_step >= 8 * LINE else y_step
    plane = _plane(tile_block * max(x_step, y_step))
    binder.need_scratch((planes + 1) * plane)
    convolution = _Forward(
        *(microkernel(1, 0).address, *_images(g, m, x, y.address), y, bias, filters, filter_plane),
        *(g.groups, inputs, outputs, tiles, tile_block, output_block),
        *(plane, x_step, multiples(binder, tile_block, x_step)),
        *(y_step, multiples(binder, tile_block, y_step)),
        *(multiples(binder, inputs, 1), fetch_evenly(binder, tile_block, inputs, outputs)),
    )
    tasks = g.groups * ceil_div(tiles, tile_block) * ceil_div(outputs, output_block)
    return Launch(_forward_kernel(m, r, is_mixed(x, y.address, y.addend)), convolution, tasks)


@symbolic.step
def _divide(tiles: int, filters: int, groups: int, inputs: int, outputs: int, threads: int) -> tuple[int, int]:
    """The tiles and outputs of a task. Fewer tiles fetch the filters more often; fewer outputs repeat transforms."""
    panels = ceil_div(outputs, PANEL)
    fewest = ceil_div(tiles, SMALL_BLOCK if filters <= CACHED_FILTERS else LARGE_BLOCK)  # blocks
    if groups * fewest >= 8 * threads:
        return round_up(ceil_div(tiles, fewest), tile_height(outputs)), panels * PANEL

    def time(task: tuple[int, int]) -> float:
        rows, columns = task[0], min(task[1], outputs)
        rounds = ceil_div(groups * ceil_div(tiles, rows) * ceil_div(outputs, columns), threads)
        stream = STREAM_COST * min(1, filters / NEAR_FILTERS)
        return rounds * _plane_cost(rows, math.hypot(rows_computed(rows, columns), stream), inputs, columns)

    heights = dict.fromkeys(ceil_div(tiles, blocks) for blocks in range(fewest, fewest + 2 * threads))
    widths = dict.fromkeys(PANEL * ceil_div(panels, blocks) for blocks in range(1, min(panels, threads) + 1))
    return min(itertools.product(heights, widths), key=time)


def input_gradient(binder: Binder, g: Geometry, m: int, dy: int, weights: int, bias: int, dx: Output) -> Launches:
    binder.need_scratch(g.windows.taps * LINE * PANEL)
    return forward(binder, g.transposed(), m, dy, weights, bias, dx, flipped=True)


@functools.cache
def _filter_kernel(m: int, r: int) -> Kernel:
    def filters(arguments: int, task: int, scratch: int) -> None:
        p = unpack(_Filters, arguments)
        task, row_block = divmod(task, -(-p.inputs // LINE))
        group, panel = divmod(task, -(-p.outputs // PANEL))
        top, left = row_block * LINE, panel * PANEL
        rows, columns = min(LINE, p.inputs - top), min(PANEL, p.outputs - left)
        step, tap = p.stored_outputs, p.stored_inputs * p.stored_outputs
        source = p.weights + top * step + group * p.outputs + left
        if p.flipped:
            for t in range(r * r):
                stored = p.weights + (r * r - 1 - t) * tap + left * step + group * p.inputs + top
                for j in range(0, columns, LANES):
                    for i in range(0, rows, LANES):
                        target = scratch + (t * LINE + i) * PANEL + j
                        transpose_block(stored + j * step + i, step, columns - j, rows - i, target, PANEL)
            source, step, tap = scratch, PANEL, LINE * PANEL
        planes = p.planes + group * (m + r - 1) ** 2 * p.plane
        for i in range(rows):
            for j in range(0, columns, LANES):
                target = planes + in_panels(top + i, p.inputs, left + j, p.outputs)
                expand(
                    FILTER, m, r, 0, (source + i * step + j, r * tap, tap), (0, r, 0, r), columns - j, target, p.plane
                )

    return Kernel(filters, f"{m}_{r}")


@functools.cache
def _forward_kernel(m: int, r: int, mixed: int) -> Kernel:
    planes = (m + r - 1) ** 2

    def convolve(arguments: int, task: int, y_planes: int) -> None:
        p = unpack(_Forward, arguments)
        task, output_block = divmod(task, -(-p.outputs // p.output_block))
        group, tile_block = group_and_block(task, p.groups, -(-p.tiles // p.tile_block), p.outputs)
        first, left = tile_block * p.tile_block, output_block * p.output_block
        tiles, outputs = min(p.tile_block, p.tiles - first), min(p.output_block, p.outputs - left)
        x_planes = y_planes + p.plane  # each product goes where the plane before it has just been read
        _expand_tiles(DATA, m, r, mixed, p.x, (first, tiles, group * p.inputs, p.inputs), x_planes, p.plane, p.x_step)
        for e in range(planes):
            x = (x_planes + e * p.plane, p.x_rows, tiles, p.counting, p.inputs)
            filters = p.filters + (group * planes + e) * p.filter_plane + left * p.inputs
            for j in range(0, outputs, PANEL):
                panel, y = filters + j * p.inputs, (p.y_rows, y_planes + e * p.plane + j, 0, 0, 0, 0)
                ahead = panel + PANEL * p.inputs if j + PANEL < outputs else filters + p.filter_plane
                invoke(p.multiply, (*x, panel, min(PANEL, outputs - j), 0, *y, ahead, *p.fetching[:]))
        for t in range(tiles):
            at, row, column = _locate(p.y, m, first + t)
            rows, columns = min(m, p.y.height - row), min(m, p.y.width - column)
            for j in range(0, outputs, LANES):
                channel = group * p.outputs + left + j
                square = (at + channel, p.y.width * p.y.step, p.y.step, rows, columns)
                source = y_planes + t * p.y_step + j
                contract(RESULT, m, r, mixed, source, p.plane, p.bias, channel, p.output, square, outputs - j)

    return Kernel(convolve, f"{m}_{r}_{mixed}")


class _Gradient(NamedTuple):
    multiply: int
    x: _Image
    dy: _Image
    dw: Output
    dw_split: int
    groups: int
    inputs: int
    outputs: int
    tiles: int
    split_tiles: int
    tile_block: int
    input_block: int
    output_block: int
    x_plane: int
    x_step: int
    x_depth: int
    dy_plane: int
    dw_plane: int
    dw_rows: int
    counting: int
    fetching: Fetching


def weight_gradient(binder: Binder, g: Geometry, m: int, x: int, dy: int, dw: Output) -> Launches:
    r, inputs, outputs, tiles = g.windows.kernel[0], g.group_inputs, g.group_outputs, _tile_count(g, m)
    planes, size = (m + r - 1) ** 2, r * r * inputs * g.outputs
    input_block = round_up(ceil_div(inputs, ceil_div(inputs, GRADIENT_CHANNELS)), LANES)
    output_block = round_up(ceil_div(outputs, ceil_div(outputs, GRADIENT_CHANNELS)), PANEL)

    def blocks() -> int:
        return g.groups * ceil_div(inputs, input_block) * ceil_div(outputs, output_block)

    splits = max(1, min(binder.threads // math.gcd(blocks(), binder.threads), tiles // LARGE_BLOCK))
    while (splits * blocks()) % binder.threads and splits * blocks() < 3 * binder.threads:
        if input_block > max(output_block, PANEL):  # squares repeat the fewest transforms
            input_block = round_up(input_block // 2, LANES)
        elif output_block > PANEL:
            output_block = round_up(output_block // 2, PANEL)
        else:
            break
    splits = max(splits, min(binder.threads // blocks(), tiles // SMALL_BLOCK))  # rather than leave threads idle
    split_tiles = ceil_div(tiles, splits)
    splits = ceil_div(tiles, split_tiles)
    tile_block = ceil_div(split_tiles, ceil_div(split_tiles, 128 if min(inputs, outputs) > 128 else 64))
    x_step, width = _plane(input_block), min(output_block, round_up(outputs, LANES))
    x_plane, dy_plane, dw_plane = (
        _plane(tile_block * x_step),
        _plane(tile_block * width),
        _plane(input_block * output_block),
    )
    binder.need_scratch(planes * (x_plane + dy_plane + dw_plane))
    parts = Output(binder.temporary(splits * size)) if splits > 1 else dw
    gradient = _Gradient(
        *(microkernel(1, 0).address, *_images(g, m, x, dy), parts, size, g.groups, inputs, outputs),
        *(tiles, split_tiles, tile_block, input_block, output_block),
        *(x_plane, x_step, multiples(binder, tile_block, x_step), dy_plane),
        *(dw_plane, multiples(binder, input_block, min(PANEL, width))),
        *(multiples(binder, input_block, 1), fetch_evenly(binder, min(inputs, input_block), tile_block, outputs)),
    )
    yield Launch(_gradient_kernel(m, r), gradient, splits * blocks())
    if splits > 1:
        yield launch_total(binder, parts.address, splits, size, dw)


@functools.cache
def _gradient_kernel(m: int, r: int) -> Kernel:
    planes = (m + r - 1) ** 2

    def correlate(arguments: int, task: int, x_planes: int) -> None:
        p = unpack(_Gradient, arguments)
        task, output_block = divmod(task, -(-p.outputs // p.output_block))
        task, input_block = divmod(task, -(-p.inputs // p.input_block))
        split, group = divmod(task, p.groups)
        top, left = input_block * p.input_block, output_block * p.output_block
        inputs, outputs = min(p.input_block, p.inputs - top), min(p.output_block, p.outputs - left)
        start, stop = split * p.split_tiles, min((split + 1) * p.split_tiles, p.tiles)
        dy_planes = x_planes + planes * p.x_plane
        dw_planes, channel = dy_planes + planes * p.dy_plane, group * p.outputs + left
        for first in range(start, stop, p.tile_block):
            tiles = min(p.tile_block, stop - first)
            _expand_tiles(
                DATA, m, r, 0, p.x, (first, tiles, group * p.inputs + top, inputs), x_planes, p.x_plane, p.x_step
            )
            _expand_tiles(RESULT, m, r, 0, p.dy, (first, tiles, channel, outputs), dy_planes, p.dy_plane, 0)
            for e in range(planes):
                x, dy = (x_planes + e * p.x_plane, p.counting, inputs, p.x_depth, tiles), dy_planes + e * p.dy_plane
                for j in range(0, outputs, PANEL):
                    panel, dw = dy + j * tiles, dw_planes + e * p.dw_plane + j * inputs
                    result = (p.dw_rows, dw, 0 if first == start else dw, 0, 0, 0)
                    ahead = panel + PANEL * tiles if j + PANEL < outputs else dy + p.dy_plane
                    invoke(p.multiply, (*x, panel, min(PANEL, outputs - j), 0, *result, ahead, *p.fetching[:]))
        row = p.groups * p.outputs
        tap = p.inputs * row
        for i in range(inputs):
            for j in range(0, outputs, LANES):
                source = dw_planes + j // PANEL * PANEL * inputs + entry(p.dw_rows + i) + j % PANEL
                square = (split * p.dw_split + (top + i) * row + channel + j, r * tap, tap, r, r)
                contract(FILTER, m, r, 0, source, p.dw_plane, 0, 0, p.dw, square, outputs - j)

    return Kernel(correlate, f"{m}_{r}")
