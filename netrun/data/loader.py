"""Makes batches ahead of their use, on other threads."""

import functools
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from netrun.data.batches import Batch, Batcher, Place

DECODERS = 8  # threads, at most, for encoded images


@functools.cache
def _threads(role: str, count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, f"netrun-{role}")


os.register_at_fork(after_in_child=_threads.cache_clear)


class Loader:
    """`place` is what the net has consumed; how far the prefetching has got never shows."""

    def __init__(self, batcher: Batcher, batch_size: int, depth: int, encoded: bool, seed: int) -> None:
        self.batcher, self.batch_size = batcher, batch_size
        self._depth, self._encoded = max(depth, 1), encoded
        self._queue: deque[Future[Batch]] = deque()
        self.seek(Place(0, b""), seed)

    def seek(self, place: Place, seed: int, stop: int | None = None) -> None:
        """Go on from `place`. The batch that reaches the position `stop` ends there, even if it is short."""
        self.place, self.seed, self._stop = place, seed, stop
        self._process = os.getpid()
        self._queue.clear()

    def peek(self) -> Batch:
        """The next batch. An error met in making it is raised here."""
        if self._process != os.getpid():  # the queue's threads stayed in the parent
            self.seek(self.place, self.seed, self._stop)
        if not self._queue:
            self._queue.append(self._submit(self.place))
        return self._queue[0].result()

    def take(self) -> Batch:
        batch = self.peek()
        # Topping up several batches at once wakes the reader less often.
        if len(self._queue) <= self._depth // 2 + 1:
            while len(self._queue) <= self._depth:
                self._queue.append(self._submit(self._queue[-1]))
        self._queue.popleft()
        self.place = batch.end
        return batch

    def _submit(self, after: Place | Future[Batch]) -> Future[Batch]:
        batcher, size, seed, stop = self.batcher, self.batch_size, self.seed, self._stop
        each = _threads("decoder", min(DECODERS, os.cpu_count() or 1)).map if self._encoded else map

        def make() -> Batch:
            start = after if isinstance(after, Place) else after.result().end
            count = min(size, stop - start.position) if stop and start.position < stop else size
            return batcher.make(start, count, seed, each)

        return _threads("reader", 1).submit(make)
