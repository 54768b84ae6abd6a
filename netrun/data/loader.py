"""Makes batches ahead of their use, on another thread."""

import os
from collections import deque
from concurrent.futures import Future

from netrun.data import threads
from netrun.data.batches import Batch, Batcher, Place, Share, skipped


class Loader:
    """A data layer's supply of batches. `place` is what the net has consumed; the prefetching never shows in it.

    It keeps `depth` batches ahead. With a depth of 0, the caller's thread makes each when it is asked for.
    """

    def __init__(self, batcher: Batcher, batch_size: int, depth: int, seed: int) -> None:
        self.batcher, self.batch_size, self._depth = batcher, batch_size, depth
        self._queue: deque[Future[Batch]] = deque()  # those after `_next`
        self._rows, self.whole_batch = range(batch_size), batch_size
        self.seek(Place(0, b""), seed)

    def divide(self, share: Share) -> None:
        """Make only this rank's rows of each batch. `place` stays that of the whole batches."""
        self._rows, self.whole_batch = share.rows(self.batch_size)
        self.seek(self.place, self.seed)

    def skip(self, batches: int) -> None:
        self.seek(skipped(self.batcher, self.place, batches * self.whole_batch), self.seed)

    def seek(self, place: Place, seed: int, stop: int | None = None) -> None:
        """Go on from `place`. The batch that reaches the position `stop` ends there, even if it is short."""
        self.place, self.seed, self._stop = place, seed, stop
        self._process = os.getpid()
        self._next: Batch | None = None
        self._queue.clear()

    def peek(self) -> Batch:
        """The next batch. An error met in making it is raised here."""
        if self._process != os.getpid():  # the queue's thread stayed in the parent
            self.seek(self.place, self.seed, self._stop)
        if self._next is None and self._queue:
            self._next = self._queue[0].result()
            self._queue.popleft()
        elif self._next is None:
            self._next = self._make(self.place, self.seed, self._stop)
        return self._next

    def take(self) -> Batch:
        batch = self.peek()
        self.place, self._next = batch.end, None
        # Topping up several batches at once wakes the reader less often.
        if len(self._queue) <= self._depth // 2:
            while len(self._queue) < self._depth:
                after = self._queue[-1] if self._queue else self.place
                self._queue.append(threads.pool("reader", 1).submit(self._make, after, self.seed, self._stop))
        return batch

    def _make(self, after: Place | Future[Batch], seed: int, stop: int | None) -> Batch:
        start = after if isinstance(after, Place) else after.result().end
        if (rows := self._rows) != range(self.whole_batch):
            batch = self.batcher.make(skipped(self.batcher, start, rows.start), len(rows), seed)
            return batch._replace(end=skipped(self.batcher, batch.end, self.whole_batch - rows.stop))
        count = min(self.batch_size, stop - start.position) if stop and start.position < stop else self.batch_size
        return self.batcher.make(start, count, seed)
