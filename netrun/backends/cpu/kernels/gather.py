"""Picks rows of a table, and adds gradients back into them. An index that is no row touches no memory."""

from typing import NamedTuple

from netrun.backends.cpu.binding import Binder, Launches, tuned
from netrun.backends.cpu.jit.compiler import Kernel, unpack
from netrun.backends.cpu.jit.machine import LANES
from netrun.backends.cpu.jit.simd import load, splat, store
from netrun.backends.cpu.kernels.labels import check_indices, index_at
from netrun.backends.cpu.matmul.gemm import launch_total
from netrun.backends.cpu.thread_pool import Launch
from netrun.backends.tuning import all_plain
from netrun.plan import epilogues, ops


class _Lookup(NamedTuple):
    table: int
    indices: int
    picked: int
    fault: int
    rows: int
    picks: int
    length: int
    each: int
    adding: int


@tuned(ops.Gather, orders=all_plain, epilogue=False)
def gather(op: ops.Gather, binder: Binder) -> Launches:
    (table, indices), (y, fault) = binder.node.inputs, binder.node.outputs
    length = y.size // indices.size
    each, tasks = binder.share(indices.size, length)
    addresses = map(binder.at, (table, indices, y, fault))
    yield Launch(_gather, _Lookup._make([*addresses, table.shape[0], indices.size, length, each, 0]), tasks)


@Kernel
def _gather(arguments: int, task: int, _: int) -> None:
    p = unpack(_Lookup, arguments)
    if task == 0:
        check_indices(p.indices, p.picks, p.rows, p.fault)
    for pick in range(task * p.each, min((task + 1) * p.each, p.picks)):
        source = p.table + max(index_at(p.indices + pick, p.rows), 0) * p.length
        for i in range(0, p.length, LANES):
            store(p.picked + pick * p.length + i, load(source + i, p.length - i), p.length - i)


@tuned(ops.GatherGradient, orders=all_plain)
def gather_gradient(op: ops.GatherGradient, binder: Binder) -> Launches:
    node, (dy, indices) = binder.node, binder.inputs
    size, adding = node.output.size, node.epilogue == (epilogues.adding(node.output),)
    direct = adding or not node.epilogue
    table, length = binder.output.address if direct else binder.temporary(size), size // op.rows
    each, tasks = binder.share(op.rows, length)
    yield Launch(_scatter, _Lookup(table, indices, dy, 0, op.rows, node.inputs[1].size, length, each, adding), tasks)
    if not direct:
        yield launch_total(binder, table, 1, size, binder.output)


@Kernel
def _scatter(arguments: int, task: int, _: int) -> None:
    """A task owns some of the table's rows."""
    p = unpack(_Lookup, arguments)
    first, stop = task * p.each, min((task + 1) * p.each, p.rows)
    for at in range(first * p.length, 0 if p.adding else stop * p.length, LANES):
        store(p.table + at, splat(0), stop * p.length - at)
    for pick in range(p.picks):
        row = index_at(p.indices + pick, p.rows)
        for i in range(0, p.length if first <= row < stop else 0, LANES):
            at, count = p.table + row * p.length + i, p.length - i
            store(at, load(at, count) + load(p.picked + pick * p.length + i, count), count)
