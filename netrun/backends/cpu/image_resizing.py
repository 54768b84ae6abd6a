"""The kernels that resize one image for `data/resizing.py`: along each row, and then down each column.

Unlike other kernels they take byte addresses, and are called by whichever thread loads the image.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types

from netrun.backends.cpu.jit.codegen import F32, I8, I32, INT, primitive
from netrun.backends.cpu.jit.compiler import Kernel, inline, unpack


class Arguments(NamedTuple):
    source: int
    channel_step: int  # in elements, as are the next two
    row_step: int
    column_step: int
    target: int
    channels: int
    height: int
    width: int
    taps: int
    rows: int  # int32, taps x height: the source's rows that make each new one
    row_weights: int
    columns: int
    column_weights: int
    scratch: int  # 4-byte values, (2 + taps x channels) x width: two spare rows, and the rows last resized


def _pointer_to(kind: Any, machine_kind: Any) -> Any:
    def pointer(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, machine_kind.as_pointer())

    return primitive(types.CPointer(kind), INT)(pointer)


_bytes, _words, _floats = _pointer_to(types.uint8, I8), _pointer_to(types.int32, I32), _pointer_to(types.float32, F32)


@Kernel
def fixed_point(arguments: int) -> None:
    """OpenCV's 8-bit bilinear arithmetic. There are two taps, whose weights are int32 2048ths."""
    p = unpack(Arguments, arguments)
    rows, weights, ready = _words(p.rows), _words(p.row_weights), -1
    for y in range(p.height):
        for row in rows[y], rows[p.height + y]:
            if row > ready:
                ready = row
                _fixed_point_row(p, row)
        for channel in range(p.channels):
            upper, lower = _words(_kept(p, rows[y] & 1, channel)), _words(_kept(p, rows[p.height + y] & 1, channel))
            line, a, b = _bytes(p.target + (channel * p.height + y) * p.width), weights[y], weights[p.height + y]
            for x in range(p.width):
                line[x] = ((np.int32(upper[x] * a) >> 16) + (np.int32(lower[x] * b) >> 16) + 2) >> 2


@inline
def _fixed_point_row(p: Arguments, row: int) -> None:
    """Gathers every tap first, so that the sums are made in vectors. A decoder's RGBX pixel is gathered as one word."""
    start, columns, weights = p.source + row * p.row_step, _words(p.columns), _words(p.column_weights)
    packed = p.channels == 3 and p.channel_step == -1 and p.column_step == 4 and start % 4 == 2
    taps = _words(p.scratch)
    if packed:
        for x in range(2 * p.width):
            taps[x] = _words(start - 2)[columns[x]]
    for channel in range(p.channels):
        if not packed:
            for x in range(2 * p.width):
                taps[x] = _bytes(start + channel * p.channel_step)[columns[x] * p.column_step]
        line, shift = _words(_kept(p, row & 1, channel)), 16 - 8 * channel & 31 if packed else 0
        for x in range(p.width):
            left, right = np.uint32(taps[x]) >> shift & 255, np.uint32(taps[p.width + x]) >> shift & 255
            line[x] = np.int32(left * weights[x] + right * weights[p.width + x]) >> 4


@functools.cache
def floating_point(real: bool) -> Kernel:
    """The kernel for any number of taps with float32 weights. Pixels are float32 if `real`, or else bytes."""

    def resize(arguments: int) -> None:
        p = unpack(Arguments, arguments)
        pixels, rows, gathered = _floats(p.source) if real else _bytes(p.source), _words(p.rows), _floats(p.scratch)
        for channel in range(p.channels):
            ready = -1
            for y in range(p.height):
                at = (channel * p.height + y) * p.width
                sums = _floats(p.target + 4 * at if real else p.scratch + 4 * p.width)
                for tap in range(p.taps):
                    row = rows[tap * p.height + y]
                    line, start = _floats(_kept(p, row % p.taps, 0)), channel * p.channel_step + row * p.row_step
                    for first in range(0, p.taps * p.width if row > ready else 0, p.width):
                        columns, weights = _words(p.columns + 4 * first), _floats(p.column_weights + 4 * first)
                        for x in range(p.width):
                            gathered[x] = pixels[start + columns[x] * p.column_step]
                        for x in range(p.width):
                            line[x] = gathered[x] * weights[x] + (line[x] if first else np.float32(0))
                    ready, weight = max(ready, row), _floats(p.row_weights)[tap * p.height + y]
                    for x in range(p.width):
                        sums[x] = line[x] * weight + (sums[x] if tap else np.float32(0))
                for x in range(0 if real else p.width):
                    _bytes(p.target + at)[x] = np.int32(min(max(np.rint(sums[x]), np.float32(0)), np.float32(255)))

    return Kernel(resize, real)


@inline
def _kept(p: Arguments, slot: int, channel: int) -> int:
    """The address at which a row of the source is kept, once it has the new width."""
    return p.scratch + 4 * p.width * (2 + slot * p.channels + channel)
