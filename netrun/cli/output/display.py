"""Chooses how a run is reported: on a terminal with a progress bar, or else as a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from netrun.cli.output.log_display import LogDisplay


@contextmanager
def choose_display() -> Iterator[LogDisplay]:
    if not sys.stderr.isatty():
        yield LogDisplay()
        return
    from netrun.cli.output.terminal import TerminalDisplay

    with TerminalDisplay().opened() as display:
        yield display
