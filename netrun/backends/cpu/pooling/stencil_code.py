"""The instructions of a stencil: one run of neighbouring pixels, held in registers, for each vector of channels."""

from collections.abc import Callable

import numpy as np
from numba import types
from numba.core import cgutils

from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit.codegen import AS_GIVEN, I64, LITERAL, Builder, Register, primitive
from netrun.backends.cpu.jit.machine import LANES

SUM = 0  # of the sources
SHARES = 1  # the sum, each times its window's share; `extra` has one for each window
MAXIMUM = 2
WINNER = 3  # the maximum, and `extra` takes the winning tap of each result
ROUTE = 4  # the sum of the sources whose winning tap, in `extra`, is this pixel
FILTER = 5  # the sum, each times its tap's weight for the channel, from `extra`
AVERAGE = 6  # the sum, times the share of the window that is this pixel

RUN = 7  # pixels

# A record of a row or of a run of columns. From OFFSET on, it repeats for each source.
PLACE, LENGTH, SOURCES, OFFSET, TAP, WINDOW = range(6)

AddRow = Callable[[Register, Register], None]  # takes a source row's record, and its offset in x


class _Run:
    """The next RUN pixels of a run, after those that are `done`. Past the run's end, its last pixel repeats."""

    def __init__(self, builder: Builder, mode: int, source: Register, links: Register) -> None:
        self.builder, self.mode = builder, mode
        self.x, self.image, self.x_step, self.ahead, self.extra, self.bias = source
        self.down, self.across, self.done, self.channels = links
        last = builder.sub(self.field(self.across, LENGTH), builder.add(self.done, I64(1)))
        self.pixels = [c.call(builder, "llvm.smin.i64", I64, I64(pixel), last) for pixel in range(RUN)]

    def field(self, record: Register, index: int) -> Register:
        return c.entry(self.builder, c.offset(self.builder, record, index))

    def as_vector(self, integer: Register) -> Register:
        return c.broadcast(self.builder, self.builder.sitofp(integer, c.F32))

    def emit(self, first_taps: list[Register], add_row: AddRow, y: Register, target: Register) -> None:
        """`first_taps` are the columns of the taps that win if no other does."""
        builder = self.builder
        with cgutils.for_range_slice(builder, I64(0), self.channels, I64(LANES)) as (self.channel, _):
            self.count = builder.sub(self.channels, self.channel)
            start = c.constant(-np.inf) if self.mode in (MAXIMUM, WINNER) else c.ZEROS
            self.results = [cgutils.alloca_once_value(builder, start) for _ in self.pixels]
            taps = (builder.add(self.field(self.down, TAP), tap) for tap in first_taps)
            self.winners = [cgutils.alloca_once_value(builder, self.as_vector(tap)) for tap in taps]
            with cgutils.for_range(builder, self.field(self.down, SOURCES)) as loop:
                row = c.offset(builder, self.down, loop.index, 3)
                add_row(row, builder.add(builder.add(self.image, self.channel), self.field(row, OFFSET)))
            self._conclude()
            self._store(y, target)

    def share(self, window: Register, pixel: int) -> Register:
        """That of a pixel of the run, given the window of the run's first."""
        at = self.builder.add(self.builder.add(self.extra, window), self.builder.add(self.done, self.pixels[pixel]))
        return c.broadcast(self.builder, self.builder.load(c.pointer(self.builder, at)))

    def operand(self, tap: Register) -> Register:
        """What `add` needs of a tap."""
        if self.mode == FILTER:
            at = c.offset(self.builder, self.builder.add(self.extra, self.channel), tap, self.channels)
            return c.load(self.builder, at, self.count)
        return self.as_vector(tap)

    def add(self, pixel: int, value: Register, operand: Register) -> None:
        builder = self.builder
        result = builder.load(self.results[pixel])
        if self.mode in (MAXIMUM, WINNER):
            wins = builder.fcmp_ordered(">", value, result)
            if self.mode == WINNER:
                builder.store(builder.select(wins, operand, builder.load(self.winners[pixel])), self.winners[pixel])
            result = builder.select(
                builder.fcmp_unordered("uno", value, value), value, builder.select(wins, value, result)
            )
        else:
            weighted = self.mode in (SHARES, FILTER)
            result = c.fma(builder, value, operand, result) if weighted else builder.fadd(result, value)
        builder.store(result, self.results[pixel])

    def _conclude(self) -> None:
        """Add the bias, or take the share. Done last, they round once and not with each source."""
        builder = self.builder
        if self.mode == FILTER:
            bias = c.load_optional(builder, self.bias, self.channel, self.count)
            for result in self.results:
                builder.store(builder.fadd(builder.load(result), bias), result)
        elif self.mode == AVERAGE:
            window = builder.add(self.field(self.down, WINDOW), self.field(self.across, WINDOW))
            for pixel, result in enumerate(self.results):
                builder.store(builder.fmul(builder.load(result), self.share(window, pixel)), result)

    def _store(self, y: Register, target: Register) -> None:
        builder, (at, step) = self.builder, target
        places = [c.offset(builder, builder.add(at, self.channel), pixel, step) for pixel in self.pixels]
        c.prefetch_output(builder, y, [c.offset(builder, place, RUN, step) for place in places])
        results = zip(places, self.results, strict=True)
        c.store_finished(builder, y, [(place, builder.load(result), self.count) for place, result in results])
        for place, winner in zip(places, self.winners, strict=True) if self.mode == WINNER else ():
            taps = builder.trunc(builder.fptosi(builder.load(winner), c.WORDS), c.BYTES)
            c.store(builder, builder.add(self.extra, place), taps, self.count)


@primitive(types.void, LITERAL, LITERAL, LITERAL, AS_GIVEN, AS_GIVEN, AS_GIVEN, AS_GIVEN, types.int64)
def emit_run(
    builder: Builder,
    mode: int,
    size: int,
    stride: int,
    source: Register,
    links: Register,
    y: Register,
    target: Register,
    limit: Register,
) -> None:
    """With a `size`, windows that wide slide over a row of `limit` pixels. Without, the records list the sources."""
    run = _Run(builder, mode, source, links)
    run.emit(*(_sliding(run, size, stride, limit) if size else _gathering(run, limit)), y, target)


def _gathering(run: _Run, fetching: Register) -> tuple[list[Register], AddRow]:
    """For pixels that have the same taps. What lies ahead of the first `fetching` taps of a row is prefetched."""
    builder, mode = run.builder, run.mode

    def add_row(row: Register, start: Register) -> None:
        with cgutils.for_range(builder, run.field(run.across, SOURCES)) as loop:
            column = c.offset(builder, run.across, loop.index, 3)
            first = builder.add(start, run.field(column, OFFSET))
            tap, window = (builder.add(run.field(row, index), run.field(column, index)) for index in (TAP, WINDOW))
            places, operand = [c.offset(builder, first, pixel, run.x_step) for pixel in run.pixels], run.operand(tap)
            with builder.if_then(builder.icmp_signed("<", loop.index, fetching)):
                for place in places:
                    c.prefetch(builder, builder.add(builder.add(run.x, run.ahead), place))
            for pixel, place in enumerate(places):
                value = c.load(builder, builder.add(run.x, place), run.count)
                if mode == ROUTE:
                    won = c.load(builder, builder.add(run.extra, place), run.count, c.BYTES)
                    here = builder.icmp_unsigned("==", won, c.broadcast(builder, builder.trunc(tap, c.I8)))
                    value = builder.select(here, value, c.ZEROS)
                elif mode == SHARES:
                    operand = run.share(window, pixel)
                run.add(pixel, value, operand)

    return [run.field(run.across, TAP)] * RUN, add_row


def _sliding(run: _Run, size: int, stride: int, width: Register) -> tuple[list[Register], AddRow]:
    """For a whole run of overlapping windows, which loads each source pixel once. A negative size reverses the taps.

    The OFFSET in the run's record is its first window's first column, which may be padding.
    """
    builder, mode, taps = run.builder, run.mode, range(abs(size))[:: 1 if size > 0 else -1]
    run.pixels = [I64(pixel) for pixel in range(RUN)]
    columns = [builder.add(run.field(run.across, OFFSET), I64(i)) for i in range((RUN - 1) * stride + len(taps))]

    def add_row(row: Register, start: Register) -> None:
        operands = [run.operand(builder.add(run.field(row, TAP), I64(tap))) for tap in taps]
        for i, column in enumerate(columns):
            at, inside = (
                c.offset(builder, builder.add(run.x, start), column, run.channels),
                builder.icmp_unsigned("<", column, width),
            )
            value = c.load(builder, at, builder.select(inside, run.count, I64(0)))
            if mode != FILTER:
                value = builder.select(inside, value, c.constant(-np.inf))
            if i < RUN * stride:
                c.prefetch(builder, builder.add(at, run.ahead))
            for pixel in range(RUN):
                if 0 <= i - pixel * stride < len(taps):
                    run.add(pixel, value, operands[i - pixel * stride])

    first_taps = [c.call(builder, "llvm.smax.i64", I64, builder.neg(columns[i * stride]), I64(0)) for i in range(RUN)]
    return first_taps, add_row
