"""Runs lists of kernel launches on several threads, without returning to Python between them.

Each thread takes its own share of a launch's tasks and then steals from the others, so a thread that is asleep or
descheduled delays nothing that it has not begun. No result depends on which thread ran a task.
Each backend has a pool of its own, so separate nets run at once.
"""

import atexit
import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from netrun import system
from netrun.backends.cpu.jit import codegen as c
from netrun.backends.cpu.jit.codegen import INT, Builder, Register, primitive
from netrun.backends.cpu.jit.compiler import Kernel, inline, invoke, pack, unpack
from netrun.backends.cpu.jit.machine import X86
from netrun.backends.cpu.jit.simd import entry

APART = 16  # int64s between counters, which keeps them off each other's cache lines
# A pool's words: the running job, how many there have been, whether the pool is gone, and the workers in the job.
CURRENT, SERIAL, CLOSED, JOINED = 0, 1, 2, APART
BUSY_SPINS = 256  # after these a waiting thread offers its core to others
IDLE_SPINS = 4096  # after these, a millisecond or two, an idle worker goes to sleep
IDLE_SECONDS = 5.0  # after sleeping this long a worker ends; the next job starts another
FLUSH_DENORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits; Arm is not slowed by denormals


class Launch(NamedTuple):
    kernel: Kernel
    arguments: Any  # a NamedTuple, or what `pack` makes of one
    tasks: int


class _Header(NamedTuple):
    launches: int
    table: int  # (function, arguments, tasks) for each launch
    threads: int
    counters: int  # the tasks done so far, and then the next ticket of each thread's share
    scratch: int
    scratch_step: int


def address(array: NDArray[Any]) -> int:
    """Where the array starts, counted in its own elements."""
    return array.__array_interface__["data"][0] // array.itemsize


class Job:
    """Launches that run one after another. `owners` are the arrays that their addresses point into."""

    def __init__(self, launches: Sequence[Launch], pool: "Pool", scratch: NDArray[np.float32], owners: object) -> None:
        packed = [pack(launch.arguments) for launch in launches]
        arguments, table = np.frombuffer(b"".join(packed), np.int64), 3 * len(launches)
        # Its words are the header, the table, the arguments and, apart from those, the counters.
        starts = [*itertools.accumulate((len(each) // 8 for each in packed), initial=len(_Header._fields) + table)]
        words = np.zeros(starts[-1] + (pool.threads + 2) * APART, np.int64)
        at, counters = address(words), starts[-1] + APART
        places = at + len(_Header._fields), pool.threads, at + counters, address(scratch), scratch.shape[1]
        rows = [
            (launch.kernel.address, at + start, launch.tasks) for launch, start in zip(launches, starts, strict=False)
        ]
        words[: starts[0]] = [*itertools.chain(_Header(len(launches), *places), *rows)]
        words[starts[0] : starts[-1]] = arguments
        self._pool, self._address, self._owners = pool, at, (words, scratch, owners)
        self._shared = any(launch.tasks > 1 for launch in launches)

    def __call__(self) -> None:
        self._pool.run(self._address, self._shared)


class Pool:
    """Runs one job at a time, on the calling thread and `threads` - 1 workers.

    Workers start with the first job that has work for them, and end with the pool or after a long sleep.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._workers: dict[int, _Worker] = {}
        self._reset()
        _pools.add(self)
        weakref.finalize(self, _dismiss, self._workers.values())

    def _reset(self) -> None:
        self._words = np.zeros(2 * APART, np.int64)
        self._address = address(self._words)
        self._turn = threading.RLock()  # a signal's handler, which runs as a job ends, may start another
        self._workers.clear()

    def run(self, job: int, shared: bool) -> None:
        """Run the job at this address; unless it is `shared`, no worker is woken for it."""
        with self._turn:
            if shared and self.threads > 1:
                self._wake()
            _lead.call(self._address, job)

    def _wake(self) -> None:
        _latest[0] = self._address
        for number in range(1, self.threads):
            worker = self._workers.get(number)
            if worker is None or worker.ended:
                try:
                    worker = self._workers[number] = _Worker(self._words, number)
                except RuntimeError:  # the system allows no more threads; those that there are do the job
                    return
            if worker.calls.empty():
                worker.calls.put(True)


class _Worker(threading.Thread):
    """A thread that joins a pool's jobs. It does not keep the pool alive."""

    def __init__(self, words: NDArray[np.int64], number: int) -> None:
        super().__init__(name=f"netrun-{number}", daemon=True)
        self.words, self.ended = words, False
        self.calls: queue.SimpleQueue[bool] = queue.SimpleQueue()  # neither an interrupt nor a finalizer can jam this
        self._follow = functools.partial(_follow.call, address(words), number, address(_latest))
        self.start()

    def run(self) -> None:
        with suppress(queue.Empty):
            while self.calls.get(timeout=IDLE_SECONDS):
                self._follow()
        self.ended = True


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_latest = np.zeros(1, np.int64)  # the pool that last woke its workers; the others' leave it the cores


def _dismiss(workers: Iterable[_Worker]) -> None:
    for worker in list(workers):
        worker.words[CLOSED] = 1
        worker.calls.put(False)


@atexit.register
def _end_workers() -> None:
    """A worker must not be in compiled code when that is unloaded."""
    workers = [thread for thread in threading.enumerate() if isinstance(thread, _Worker) and thread.is_alive()]
    _dismiss(workers)
    for worker in workers:
        worker.join()


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    for pool in _pools:
        pool._reset()


system.after_fork(_forget_workers)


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


@primitive(INT, INT, INT, INT)
def _exchange(builder: Builder, word: Register, expected: Register, value: Register) -> Register:
    """Stores the value if the word is as expected. Returns what the word was."""
    return builder.extract_value(builder.cmpxchg(c.pointer(builder, word, c.I64, 8), expected, value, "seq_cst"), 0)


@primitive(types.void, INT)
def _relax(builder: Builder, spins: Register) -> None:
    with builder.if_else(builder.icmp_signed("<", spins, c.I64(BUSY_SPINS))) as (soon, late):
        with soon:
            if X86:
                c.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with late:
            c.call(builder, system.YIELD_FUNCTION, c.I32)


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
def _await(word: int, low: int, high: int) -> None:
    spins = 0
    while not low <= _read(word) <= high:
        _relax(spins)
        spins += 1


@inline
def _take(counter: int, first: int, stop: int) -> int:
    """The next ticket of a share, or one from `stop` on if none is left. Tickets number all the tasks of a job."""
    while True:
        seen = _read(counter)
        ticket = max(seen, first)
        if ticket >= stop or _exchange(counter, seen, ticket + 1) == seen:
            return ticket


@inline
def _work(header: int, thread: int) -> None:
    job = unpack(_Header, header)
    mode, done, before = _set_float_mode(-1, FLUSH_DENORMALS), job.counters, 0
    following, end = job.table, job.table + 3 * job.launches
    while following < end:
        row, tasks, following = following, entry(following + 2), following + 3
        while tasks == 1 and following < end and entry(following + 2) == 1:  # no barrier is needed between those
            following += 3
        for turn in range(job.threads):
            owner, finished = (thread + turn) % job.threads, 0
            first, stop = before - (-tasks * owner // job.threads), before - (-tasks * (owner + 1) // job.threads)
            if turn and _read(done) >= before + tasks:
                break
            while first < stop:
                ticket = _take(done + (owner + 1) * APART, first, stop)
                if ticket >= stop:
                    break
                for each in range(row, following, 3):
                    invoke(entry(each), (entry(each + 1), ticket - before, job.scratch + thread * job.scratch_step))
                finished += 1
            if finished:
                _add(done, finished)
        before += tasks
        _await(done, before, 1 << 62)
    _set_float_mode(0, mode)


@Kernel
def _lead(pool: int, header: int) -> None:
    job = unpack(_Header, header)
    for counter in range(job.threads + 1):
        _write(job.counters + counter * APART, 0)
    _add(pool + CURRENT, header)
    _add(pool + SERIAL, 1)
    _work(header, 0)
    _add(pool + CURRENT, -header)
    _await(pool + JOINED, 0, 0)  # whoever joins after this finds no job


@Kernel
def _follow(pool: int, thread: int, latest: int) -> None:
    served, spins = 0, 0
    while spins < IDLE_SPINS and not _read(pool + CLOSED):
        serial = _read(pool + SERIAL)
        if serial != served:
            _add(pool + JOINED, 1)
            header = _read(pool + CURRENT)
            if header:
                _work(header, thread)
            _add(pool + JOINED, -1)
            served, spins = serial, 0
        elif _read(latest) != pool:
            return
        _relax(spins)
        spins += 1
