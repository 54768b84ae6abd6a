"""Tables of offsets, through which kernels find their operands. None outlives the jobs that use it."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends.cpu.binding import Binder
from netrun.backends.cpu.jit.compiler import inline
from netrun.backends.cpu.jit.simd import put_entry
from netrun.plan import symbolic
from netrun.plan.graph import Shape

Table = NDArray[np.int64]

MOST_STORED = 1 << 15  # points in a grid's table; each task works out its own stretch of a larger one


def shared(make: Callable[..., Table]) -> Callable[..., Table]:
    """A decorator under which equal arguments give one table, for as long as something else holds that."""
    tables: weakref.WeakValueDictionary[Hashable, Table] = weakref.WeakValueDictionary()

    @functools.wraps(make)
    def find(*arguments: Hashable) -> Table:
        table = tables.get(arguments)
        if table is None:
            table = tables[arguments] = make(*arguments)
        return table

    return symbolic.step(find)


@shared
def _points(sizes: Shape, steps: Shape) -> Table:
    table = np.arange(sizes[0], dtype=np.int64) * steps[0]
    for size, step in zip(sizes[1:], steps[1:], strict=True):
        table = np.add.outer(table, np.arange(size) * step).ravel()
    return table


def multiples(binder: Binder, count: int, step: int) -> int:
    """The address of a table of 0, step, 2 * step..."""
    return binder.keep(_points((count,), (step,)))


class Offsets(NamedTuple):
    """A Grid as a kernel's argument."""

    table: int  # 0 if it has none
    rows: int
    columns: int
    plane_step: int
    row_step: int
    column_step: int


class Grid(NamedTuple):
    """The offsets of the points of a grid of up to three axes, in C order."""

    sizes: Shape
    steps: Shape

    @property
    def points(self) -> int:
        return math.prod(self.sizes)

    @property
    def first_step(self) -> int:
        """From the first point to the second."""
        return next((step for size, step in zip(self.sizes[::-1], self.steps[::-1], strict=True) if size > 1), 0)

    @property
    def run(self) -> int:
        """How many points lie side by side in memory."""
        run = 1
        for size, step in zip(self.sizes[::-1], self.steps[::-1], strict=True):
            if size > 1 and step != run:
                break
            run *= size
        return run

    def table(self, binder: Binder) -> int:
        return binder.keep(_points(*self))

    def offsets(self, binder: Binder) -> Offsets:
        table = 0 if symbolic.varies(*self.sizes, *self.steps) or self.points > MOST_STORED else self.table(binder)
        return Offsets(table, *(1, 1, *self.sizes)[-2:], *(0, 0, *self.steps)[-3:])


@inline
def look_up(grid: Offsets, first: int, count: int, room: int) -> int:
    """The address of a table of `count` offsets from the `first` on. It may be made in `room`, of 2 * count floats."""
    if grid.table:
        return grid.table + first
    table, done = room // 2, 0
    plane, row = divmod(first // grid.columns, grid.rows)
    column = first % grid.columns
    while done < count:
        start = plane * grid.plane_step + row * grid.row_step + column * grid.column_step
        run = min(grid.columns - column, count - done)
        for i in range(run):
            put_entry(table + done + i, start + i * grid.column_step)
        done, column = done + run, 0
        plane, row = (plane, row + 1) if row + 1 < grid.rows else (plane + 1, 0)
    return table
