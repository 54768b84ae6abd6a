"""When to write a spare snapshot: one that nobody asked for, in case the job is killed without warning."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

LEAST_SECONDS, MOST_SECONDS = 1, 300
SHARE_OF_RUN = 0.1  # that a kill may lose, within those bounds
SHARE_FOR_WRITING = 0.01  # of the run's time, which comes before all of those


class SpareClock:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._next = self._began + LEAST_SECONDS

    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Times any snapshot, and so sets when the next spare one is due."""
        before = time.monotonic()
        yield
        now = time.monotonic()
        at_risk = min(max((now - self._began) * SHARE_OF_RUN, LEAST_SECONDS), MOST_SECONDS)
        self._next = now + max(at_risk, (now - before) / SHARE_FOR_WRITING)
