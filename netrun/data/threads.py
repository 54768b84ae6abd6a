"""The threads that read and decode."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from netrun import system

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = system.usable_cores()


@functools.cache
def pool(role: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"netrun-{role}")


system.after_fork(pool.cache_clear)


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = CORES, chunk: int = 16
) -> Iterator[Result]:
    """Like `map`. A thread takes `chunk` items at a time, and only a few chunks wait in memory."""

    def each(some: list[Item]) -> list[Result]:
        return list(map(function, some))

    rest, waiting = iter(items), deque[Future[list[Result]]]()
    try:
        while some := list(itertools.islice(rest, chunk)):
            waiting.append(pool("decoder", threads).submit(each, some))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
