"""Gives signals their effects on training: "stop" (with a snapshot), "snapshot" or "none"."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

EFFECTS: Mapping[int, str] = {signal.SIGINT: "stop", signal.SIGHUP: "snapshot", signal.SIGTERM: "stop"}
RELAYED: Mapping[int, str] = {signal.SIGTERM: "stop", signal.SIGUSR1: "snapshot"}  # from `launch` to its ranks
ECHO_SECONDS = 0.2  # wrappers such as `timeout` deliver one signal twice


@contextmanager
def handled(effects: Mapping[int, str], request: Callable[[str], None]) -> Iterator[None]:
    """A second Ctrl-C that means "stop" does not wait for the snapshot."""
    interrupted_at = float("inf")

    def handle(number: int, _: object) -> None:
        nonlocal interrupted_at
        if number == signal.SIGINT and effects[number] == "stop":
            interrupted_at = min(interrupted_at, time.monotonic())
            if time.monotonic() - interrupted_at > ECHO_SECONDS:
                raise KeyboardInterrupt
        if effects[number] != "none":
            request(effects[number])

    previous = {number: signal.signal(number, handle) for number in effects}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
