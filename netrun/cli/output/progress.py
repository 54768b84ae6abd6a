"""Shows how far a long job is."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from netrun.logs import log
from netrun.workflows.presentation.progress import Progress

BAR_SECONDS, LOG_SECONDS = 0.1, 10  # between reports of progress


def _every(seconds: float, report: Progress) -> Progress:
    due = time.monotonic() + seconds

    def progress(done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            report(done, total)
            due = time.monotonic() + seconds

    return progress


@contextmanager
def shown_progress(unit: str) -> Iterator[Progress]:
    """A bar on a terminal, and otherwise lines in the log."""
    if not sys.stderr.isatty():
        yield _every(LOG_SECONDS, lambda done, total: log.info("Processed %d %s.", done, unit))
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), unit, progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield _every(BAR_SECONDS, lambda done, total: bar.update(task, completed=done, total=total))
