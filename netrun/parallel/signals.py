"""Signals, and the other ways to ask a training run to "stop" (with a snapshot) or to "snapshot"."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from netrun import system

Request = Callable[[str], None]

ECHO_SECONDS = 0.2  # wrappers such as `timeout` deliver one signal twice
WATCH_SECONDS = 0.5  # between looks at a stop file

_requests: list[Request] = []  # of the `handled` blocks that are running


def signal_effects(sigint: str = "stop", sighup: str = "snapshot") -> dict[int, str]:
    """What each signal does: "stop", "snapshot" or "none"."""
    stops = dict.fromkeys(system.STOP_SIGNALS, "stop")
    return {signal.SIGINT: sigint} | dict.fromkeys(system.HANG_UP_SIGNALS, sighup) | stops


EFFECTS: Mapping[int, str] = signal_effects()


@contextmanager
def handled(effects: Mapping[int, str], request: Request) -> Iterator[None]:
    """Meanwhile, signals and `deliver` call `request`. A second Ctrl-C that means "stop" does not wait."""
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
    _requests.append(request)
    try:
        yield
    finally:
        _requests.pop()
        for number, old in previous.items():
            signal.signal(number, old)


def deliver(effect: str) -> bool:
    """Pass an effect to the innermost `handled` block, from any thread. Returns whether there is one."""
    for request in _requests[-1:]:
        request(effect)
        return True
    return False


@contextmanager
def watching(stop_file: Path) -> Iterator[None]:
    """Meanwhile, making or touching the file delivers "stop". One that an earlier run left does nothing."""

    def written() -> int | None:
        # A network file system answers `stat` from its cache for up to a minute, but not `open`.
        with suppress(OSError), stop_file.open("rb"):
            return stop_file.stat().st_mtime_ns
        return None

    def watch() -> None:
        while not over.wait(WATCH_SECONDS):
            if written() not in (before, None):
                deliver("stop")

    before, over = written(), threading.Event()
    threading.Thread(target=watch, name="netrun-stop-file", daemon=True).start()
    try:
        yield
    finally:
        over.set()
