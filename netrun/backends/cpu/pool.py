"""Runs lists of kernel launches on several threads, without returning to Python between them.

Each thread takes its own share of a launch's tasks and then steals from the others, so a thread that is asleep or
descheduled delays nothing that it has not begun. No result depends on which thread ran a task.
"""

import atexit
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from netrun.backends.cpu import codegen as c
from netrun.backends.cpu.codegen import INT, Builder, Register, primitive
from netrun.backends.cpu.compiler import Kernel, inline, invoke, pack, unpack
from netrun.backends.cpu.machine import X86
from netrun.backends.cpu.simd import entry

APART = 16  # int64s between counters, which keeps them off each other's cache lines
CURRENT, SERIAL, JOINED = 0, 1, APART  # a pool's words: the running job, how many there have been, workers in it
BUSY_SPINS = 256  # after these a waiting thread offers its core to others
IDLE_SPINS = 4096  # after these, a millisecond or two, an idle worker goes to sleep
FLUSH_DENORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits; Arm is not slowed by denormals


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]
    tasks: int


class _Header(NamedTuple):
    launches: int
    table: int  # (function, arguments, tasks) for each launch
    threads: int
    counters: int  # for each launch: tasks done, then tasks taken from each thread's share
    scratch: int
    scratch_step: int


def address(array: NDArray[Any]) -> int:
    """Where the array starts, counted in its own elements."""
    return array.__array_interface__["data"][0] // array.itemsize


class Job:
    """Launches that run one after another. `owners` are the arrays that their addresses point into."""

    def __init__(self, launches: Sequence[Launch], scratch: NDArray[np.float32], owners: object) -> None:
        threads = len(scratch)
        packed = [pack(launch.arguments) for launch in launches]
        arguments = np.frombuffer(b"".join(packed), np.int64).copy()
        starts = address(arguments) + np.cumsum([0, *map(len, packed)]) // 8
        table = np.array([(each.kernel.address, at, each.tasks) for each, at in zip(launches, starts, strict=False)])
        counters = np.zeros(len(launches) * (threads + 1) * APART, np.int64)
        header = _Header(len(launches), address(table), threads, address(counters), address(scratch), scratch.shape[1])
        self._header = np.array(header)
        self._owners = arguments, table, counters, scratch, owners
        self._threads, self._address = threads, address(self._header)
        self._shared = any(launch.tasks > 1 for launch in launches)

    def __call__(self) -> None:
        _pool(self._threads).run(self._address, self._shared)


class _Pool:
    def __init__(self, threads: int) -> None:
        self._words = np.zeros(2 * APART, np.int64)
        self._address = address(self._words)
        self._lead, self._follow = _lead.compiled.ctypes, _follow.compiled.ctypes
        self._turn, self._news = threading.Lock(), threading.Condition()
        self._jobs, self._closed = 0, False
        self._workers = [
            threading.Thread(target=self._serve, args=[thread], name=f"netrun-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()
        atexit.register(self._close)  # a worker must not be in compiled code when that is unloaded

    def run(self, job: int, shared: bool) -> None:
        with self._turn:
            if shared:
                self._announce()
            self._lead(self._address, job)

    def _announce(self) -> None:
        with self._news:
            self._jobs += 1
            self._news.notify_all()

    def _serve(self, thread: int) -> None:
        seen = 0
        while True:
            with self._news:
                while self._jobs == seen:
                    self._news.wait()
                seen = self._jobs
                if self._closed:
                    return
            self._follow(self._address, thread)

    def _close(self) -> None:
        if any(worker.is_alive() for worker in self._workers):
            self._closed = True
            self._announce()
            for worker in self._workers:
                worker.join()


_pool = functools.cache(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of its parent's threads


@primitive(INT, INT)
def _read(builder: Builder, word: Register) -> Register:
    return builder.load_atomic(c.pointer(builder, word, c.I64, 8), "seq_cst", 8)


@primitive(types.void, INT, INT)
def _write(builder: Builder, word: Register, value: Register) -> None:
    builder.store_atomic(value, c.pointer(builder, word, c.I64, 8), "release", 8)


@primitive(INT, INT, INT)
def _add(builder: Builder, word: Register, amount: Register) -> Register:
    """Returns the earlier value."""
    return builder.atomic_rmw("add", c.pointer(builder, word, c.I64, 8), amount, "seq_cst")


@primitive(types.void, INT)
def _relax(builder: Builder, spins: Register) -> None:
    with builder.if_else(builder.icmp_signed("<", spins, c.I64(BUSY_SPINS))) as (soon, late):
        with soon:
            if X86:
                c.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with late:
            c.call(builder, "sched_yield", c.I32)


@primitive(INT, INT, INT)
def _set_float_mode(builder: Builder, keep: Register, add: Register) -> Register:
    """Sets the floating-point control word to (word & keep) | add, and returns what it was."""
    if not X86:
        return c.I64(0)
    slot = cgutils.alloca_once(builder, c.I32)
    c.call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    before = builder.zext(builder.load(slot), c.I64)
    builder.store(builder.trunc(builder.or_(builder.and_(before, keep), add), c.I32), slot)
    c.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    return before


@inline
def _await(word: int, value: int) -> None:
    spins = 0
    while _read(word) != value:
        _relax(spins)
        spins += 1


@inline
def _work(header: int, thread: int) -> None:
    job = unpack(_Header, header)
    mode = _set_float_mode(-1, FLUSH_DENORMALS)
    for launch in range(job.launches):
        row, done = job.table + 3 * launch, job.counters + launch * (job.threads + 1) * APART
        tasks = entry(row + 2)
        for turn in range(job.threads):
            if _read(done) == tasks:
                break
            owner = (thread + turn) % job.threads
            first, stop = -(-tasks * owner // job.threads), -(-tasks * (owner + 1) // job.threads)
            taken, finished = done + (owner + 1) * APART, 0
            while first + _read(taken) < stop:
                task = first + _add(taken, 1)
                if task < stop:
                    invoke(entry(row), (entry(row + 1), task, job.scratch + thread * job.scratch_step))
                    finished += 1
            if finished:
                _add(done, finished)
        _await(done, tasks)
    _set_float_mode(0, mode)


@Kernel
def _lead(pool: int, header: int) -> None:
    job = unpack(_Header, header)
    for counter in range(job.launches * (job.threads + 1)):
        _write(job.counters + counter * APART, 0)
    _add(pool + CURRENT, header)
    _add(pool + SERIAL, 1)
    _work(header, 0)
    _add(pool + CURRENT, -header)
    _await(pool + JOINED, 0)  # whoever joins after this finds no job


@Kernel
def _follow(pool: int, thread: int) -> None:
    served, spins = 0, 0
    while spins < IDLE_SPINS:
        serial = _read(pool + SERIAL)
        if serial != served:
            _add(pool + JOINED, 1)
            header = _read(pool + CURRENT)
            if header:
                _work(header, thread)
            _add(pool + JOINED, -1)
            served, spins = serial, 0
        _relax(spins)
        spins += 1
