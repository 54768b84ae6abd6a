"""The instructions of a stencil: one run of neighbouring pixels, held in registers, for each vector of channels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from numba import types
from numba.core import cgutils

from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit import epilogue, short
from netrun.backends.cpu.jit.codegen import AS_GIVEN, I64, LITERAL, Builder, Register, primitive
from netrun.backends.cpu.jit.machine import LANES, LINE

SUM = 0  # of the sources
SHARES = 1  # the sum, each times its window's share; `extra` has one for each window
MAXIMUM = 2
WINNER = 3  # the maximum, and `extra` takes the winning tap of each result
ROUTE = 4  # the sum of the sources whose winning tap, in `extra`, is this pixel
FILTER = 5  # the sum, each times its tap's weight for the channel, from `extra`
AVERAGE = 6  # the sum, times the share of the window that is this pixel
CORRELATE = 7  # the result is given; `extra` adds up its products with the sources, for each tap and channel

RUN = 7  # pixels

# A record of a row or of a run of columns. From OFFSET on, it repeats for each source.
PLACE, LENGTH, SOURCES, OFFSET, TAP, WINDOW = range(6)

AddRow = Callable[[Register, Register], None]  # takes a source row's record, and its offset in x


class _Run:
    """The next RUN pixels of a run, after those that are `done`. Past the run's end, its last pixel repeats."""

    def __init__(
        self, builder: Builder, mode: int, whole: int, mixed: int, group: int, source: Register, links: Register
    ) -> None:
        self.builder, self.mode, self.whole, self.mixed = builder, mode, whole, mixed
        self.group, self.member = group, 0
        self.x, self.image, self.x_step, self.ahead, self.extra, self.bias = source
        self.down, self.across, self.done, self.channels = links
        self.covered, self.length = I64(0), builder.sub(self.field(self.across, LENGTH), self.done)
        self.pixels = [c.smaller(builder, I64(pixel), builder.sub(self.length, I64(1))) for pixel in range(RUN)]

    def field(self, record: Register, index: int) -> Register:
        return c.entry(self.builder, c.offset(self.builder, record, index))

    def load(self, source: Register) -> Register:
        """Each lane gets the present member of its group of channels."""
        value = short.load_either(self.builder, self.mixed, source, self.count)
        lanes = [lane - lane % self.group + self.member for lane in range(LANES)]
        return self.builder.shuffle_vector(value, value, c.WORDS(lanes))

    def prefetch(self, source: Register) -> None:
        if not self.member:
            c.prefetch(self.builder, short.to_fetch(self.builder, self.mixed, source))

    def as_vector(self, integer: Register) -> Register:
        return c.broadcast(self.builder, self.builder.sitofp(integer, c.F32))

    def at_new_line(self) -> AbstractContextManager[None]:
        """A block for only one of the vectors of channels that share a cache line."""
        return self.builder.if_then(
            self.builder.icmp_signed("<", self.builder.and_(self.channel, I64(LINE - 1)), I64(LANES))
        )

    def is_new(self, row: Register, stride: int, backward: bool) -> Register:
        """Whether this source row is among the lowest few, which the row of results above did not read."""
        if backward:
            return self.builder.icmp_signed("==", row, self.down)
        return self.builder.icmp_signed(
            ">=",
            row,
            c.offset(self.builder, self.down, self.builder.sub(self.field(self.down, SOURCES), I64(stride)), 3),
        )

    def emit(self, first_taps: list[Register], add_row: AddRow, y: Register, target: Register) -> None:
        """`first_taps` are the columns of the taps that win if no other does."""
        builder = self.builder
        with cgutils.for_range_slice(builder, I64(0), self.channels, I64(LANES)) as (self.channel, _):
            self.count = None if self.whole else builder.sub(self.channels, self.channel)
            if self.whole:  # the last vector overlaps the one before it
                self.channel = c.smaller(builder, self.channel, builder.sub(self.channels, I64(LANES)))
            start = c.constant(-np.inf) if self.mode in (MAXIMUM, WINNER) else c.ZEROS
            self.results = [cgutils.alloca_once_value(builder, start) for _ in self.pixels]
            if self.mode == CORRELATE:
                self._load_given(y[0], target)
            taps = (builder.add(self.field(self.down, TAP), tap) for tap in first_taps)
            self.winners = [cgutils.alloca_once_value(builder, self.as_vector(tap)) for tap in taps]
            with cgutils.for_range(builder, self.field(self.down, SOURCES)) as loop:
                row = c.offset(builder, self.down, loop.index, 3)
                for member in range(self.group):
                    self.member = member
                    add_row(row, builder.add(builder.add(self.image, self.channel), self.field(row, OFFSET)))
            if self.mode != CORRELATE:
                self._conclude()
                self._store(y, target)

    def _load_given(self, y: Register, target: Register) -> None:
        """A pixel that repeats, or that the run before has covered, counts as zero."""
        builder, (at, step) = self.builder, target
        for number, (pixel, result) in enumerate(zip(self.pixels, self.results, strict=True)):
            place = c.offset(builder, builder.add(builder.add(y, at), self.channel), pixel, step)
            c.prefetch(builder, c.offset(builder, place, RUN, step))
            own = builder.icmp_unsigned(
                "<", builder.sub(I64(number), self.covered), builder.sub(self.length, self.covered)
            )
            builder.store(builder.select(own, c.load(builder, place, self.count), c.ZEROS), result)

    def share(self, window: Register, pixel: int) -> Register:
        """That of a pixel of the run, given the window of the run's first."""
        at = self.builder.add(self.builder.add(self.extra, window), self.builder.add(self.done, self.pixels[pixel]))
        return c.broadcast(self.builder, self.builder.load(c.pointer(self.builder, at)))

    @contextmanager
    def operands(self, taps: list[Register]) -> Iterator[list[Register]]:
        """What `add` needs of these taps."""
        builder = self.builder
        rows = (c.offset(builder, I64(self.member), tap, self.group) for tap in taps)
        places = [c.offset(builder, builder.add(self.extra, self.channel), row, self.channels) for row in rows]
        if self.mode != CORRELATE:
            yield (
                [c.load(builder, at, self.count) for at in places]
                if self.mode == FILTER
                else [*map(self.as_vector, taps)]
            )
            return
        yield (sums := [cgutils.alloca_once_value(builder, c.ZEROS) for _ in taps])
        for at, total in zip(places, sums, strict=True):
            c.store(builder, at, builder.fadd(c.load(builder, at, self.count), builder.load(total)), self.count)

    def add(self, pixel: int, value: Register, operand: Register) -> None:
        builder = self.builder
        result = builder.load(self.results[pixel])
        if self.mode == CORRELATE:
            builder.store(c.fma(builder, value, result, builder.load(operand)), operand)
            return
        if self.mode in (MAXIMUM, WINNER):
            wins = builder.fcmp_ordered(">", value, result)
            if self.mode == WINNER:
                builder.store(builder.select(wins, operand, builder.load(self.winners[pixel])), self.winners[pixel])
            nan = builder.sext(builder.fcmp_unordered("uno", value, value), c.WORDS)  # all ones, which is a NaN too
            larger = builder.bitcast(builder.select(wins, value, result), c.WORDS)
            result = builder.bitcast(builder.or_(larger, nan), c.FLOATS)
        else:
            weighted = self.mode in (SHARES, FILTER)
            result = c.fma(builder, value, operand, result) if weighted else builder.fadd(result, value)
        builder.store(result, self.results[pixel])

    def _conclude(self) -> None:
        """Add the bias, or take the share. Done last, they round once and not with each source."""
        builder = self.builder
        if self.mode in (SUM, FILTER):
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
        with self.at_new_line():
            epilogue.prefetch_output(builder, y, [c.offset(builder, place, RUN, step) for place in places], self.mixed)
        results = zip(places, self.results, strict=True)
        epilogue.store_finished(
            builder,
            y,
            [(place, builder.load(result), self.count) for place, result in results],
            [self.channel] * RUN * (self.mode in (SUM, FILTER)),
            self.mixed,
        )
        for place, winner in zip(places, self.winners, strict=True) if self.mode == WINNER else ():
            taps = builder.trunc(builder.fptosi(builder.load(winner), c.WORDS), c.BYTES)
            c.store(builder, builder.add(self.extra, place), taps, self.count)


@primitive(
    types.void,
    LITERAL,
    LITERAL,
    LITERAL,
    LITERAL,
    LITERAL,
    LITERAL,
    AS_GIVEN,
    AS_GIVEN,
    AS_GIVEN,
    AS_GIVEN,
    types.int64,
)
def emit_run(
    builder: Builder,
    mode: int,
    whole: int,
    mixed: int,
    group: int,
    size: int,
    stride: int,
    source: Register,
    links: Register,
    y: Register,
    target: Register,
    limit: Register,
) -> None:
    """With a `size`, windows that wide slide over a row of `limit` pixels. Without, the records list the sources.

    With `whole`, only whole vectors are loaded and stored. A filter joins the channels of each `group`.
    """
    run = _Run(builder, mode, whole, mixed, group, source, links)
    run.emit(*(_sliding(run, size, stride, limit) if size else _gathering(run, limit)), y, target)


def _gathering(run: _Run, fetching: Register) -> tuple[list[Register], AddRow]:
    """For pixels that have the same taps. What lies ahead of the first `fetching` taps of a row is prefetched."""
    builder, mode = run.builder, run.mode

    def add_row(row: Register, start: Register) -> None:
        with cgutils.for_range(builder, run.field(run.across, SOURCES)) as loop:
            column = c.offset(builder, run.across, loop.index, 3)
            first = builder.add(start, run.field(column, OFFSET))
            tap, window = (builder.add(run.field(row, index), run.field(column, index)) for index in (TAP, WINDOW))
            places = [c.offset(builder, first, pixel, run.x_step) for pixel in run.pixels]
            with builder.if_then(builder.icmp_signed("<", loop.index, fetching)), run.at_new_line():
                for place in places:
                    run.prefetch(builder.add(builder.add(run.x, run.ahead), place))
            with run.operands([tap]) as [operand]:
                for pixel, place in enumerate(places):
                    value = run.load(builder.add(run.x, place))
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

    The OFFSET in the run's record is its first window's first column, which may be padding. Only half a window
    at each end of the run may be. Its SOURCES are the number of its pixels that the run before it covers.
    """
    builder, mode, taps = run.builder, run.mode, range(abs(size))[:: 1 if size > 0 else -1]
    run.pixels, run.covered = [I64(pixel) for pixel in range(RUN)], run.field(run.across, SOURCES)
    columns = [builder.add(run.field(run.across, OFFSET), I64(i)) for i in range((RUN - 1) * stride + len(taps))]

    def add_row(row: Register, start: Register) -> None:
        first = c.offset(builder, builder.add(builder.add(run.x, start), run.ahead), columns[0], run.channels)
        with builder.if_then(run.is_new(row, stride, size < 0)), run.at_new_line():
            for i in range(RUN * stride):
                run.prefetch(c.offset(builder, first, i, run.channels))
        with run.operands([builder.add(run.field(row, TAP), I64(tap)) for tap in taps]) as operands:
            for i, column in enumerate(columns):
                outer, inside = min(i, len(columns) - 1 - i) < len(taps) // 2, builder.icmp_unsigned("<", column, width)
                safe = builder.select(inside, column, I64(0)) if outer else column
                at = c.offset(builder, builder.add(run.x, start), safe, run.channels)
                value = run.load(at)
                if outer:
                    value = builder.select(inside, value, c.constant(-np.inf if mode in (MAXIMUM, WINNER) else 0))
                for pixel in range(RUN):
                    if 0 <= i - pixel * stride < len(taps):
                        run.add(pixel, value, operands[i - pixel * stride])

    first_taps = [c.call(builder, "llvm.smax.i64", I64, builder.neg(columns[i * stride]), I64(0)) for i in range(RUN)]
    return first_taps, add_row
