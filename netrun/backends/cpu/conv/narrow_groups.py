"""Rearranges the weights of groups that are narrower than a vector.

Those that the stencil cannot take are multiplied several at a time, with zeros as the weights between them.
"""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import Output, finish, get, load, put, splat, store
from netrun.backends.cpu.thread_pool import Launch
from netrun.plan.graph import Shape


def merged_together(groups: int, group_outputs: int) -> int:
    """How many groups to take as one."""
    return max(count for count in range(1, max(LANES // group_outputs, 1) + 1) if groups % count == 0)


class _Merging(NamedTuple):
    splitting: int
    source: int
    target: Output
    together: int
    inputs: int  # of a group
    outputs: int
    groups: int
    rows: int
    each: int


def launch_merging(
    binder: Binder, shape: Shape, taps: int, groups: int, source: int, target: Output, splitting: bool = False
) -> Launch:
    """From weights of this shape to those of the merged groups or, if `splitting`, back."""
    outputs, inputs = shape[0] // groups, shape[1]
    together = merged_together(groups, outputs)
    each, tasks = binder.share(taps * inputs, together * groups * LANES)
    return Launch(
        _merge, _Merging(splitting, source, target, together, inputs, outputs, groups, taps * inputs, each), tasks
    )


@Kernel
def _merge(arguments: int, task: int, _: int) -> None:
    p = unpack(_Merging, arguments)
    width = p.groups * p.outputs
    for row in range(task * p.each, min((task + 1) * p.each, p.rows)):
        tap, channel = divmod(row, p.inputs)
        for member in range(p.together):
            merged = ((tap * p.together + member) * p.inputs + channel) * width
            for i in range(0, 0 if p.splitting else width, LANES):
                store(p.target.address + merged + i, splat(0), width - i)
            for i in range(member * p.outputs, width, p.together * p.outputs):
                if p.splitting:
                    finish(p.target, row * width + i, load(p.source + merged + i, p.outputs), p.outputs)
                else:
                    store(p.target.address + merged + i, load(p.source + row * width + i, p.outputs), p.outputs)


class _Squares(NamedTuple):
    source: int
    target: int
    groups: int
    side: int
    taps: int
    each: int


def launch_transposing(binder: Binder, taps: int, groups: int, side: int, source: int, target: int) -> Launch:
    """Exchanges each group's inputs and outputs, of which it has `side` each."""
    each, tasks = binder.share(taps, groups * side * side * LANES)
    return Launch(_transpose, _Squares(source, target, groups, side, taps, each), tasks)


@Kernel
def _transpose(arguments: int, task: int, _: int) -> None:
    p = unpack(_Squares, arguments)
    width = p.groups * p.side
    for tap in range(task * p.each, min((task + 1) * p.each, p.taps)):
        for corner in range(tap * p.side * width, (tap * p.side + 1) * width, p.side):
            for i in range(p.side):
                for j in range(p.side):
                    put(p.target + corner + i * width + j, get(p.source + corner + j * width + i))
