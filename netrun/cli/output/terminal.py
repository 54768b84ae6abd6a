"""Reports to a terminal: a progress bar, and results on standard output."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from netrun.cli.output.log_display import LogDisplay
from netrun.logs import redirected
from netrun.net import Net
from netrun.parallel.division import own_batch
from netrun.solver import Listener, Score, Solver
from netrun.workflows.evaluate import Evaluation
from netrun.workflows.timing import Timing

REFRESH_SECONDS = 0.2
MOST_SCORES = 8  # on one line of progress


def plain_console(stderr: bool, width: int | None = None) -> Console:
    """Returns a console that prints names as they are, never as markup."""
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


class _Handler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(
            record.getMessage(), style="yellow" if record.levelno > logging.INFO else "dim", soft_wrap=True
        )


class TerminalDisplay(LogDisplay, Listener):
    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
        )
        self._progress = Progress(
            *columns, console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._task: TaskID | None = None
        self._shown_at, self._shown_iteration = 0.0, 0

    @contextmanager
    def opened(self) -> Iterator[Self]:
        with redirected(_Handler(self._console)), self._progress:
            yield self

    def follow(self, solver: Solver) -> None:
        self._solver = solver
        self._batch = own_batch(solver.net) * solver.replica.batch_factor * solver.param.iter_size
        self._epoch = solver.epoch_length
        solver.listeners[:] = [self]

    def started(self, iteration: int) -> None:
        self._task = self._progress.add_task("", total=self._solver.param.max_iter, completed=iteration)
        self._started_at = self._shown_at = time.perf_counter()
        self._shown_iteration = iteration

    def stepped(self, iteration: int, loss: float, rate: float) -> None:
        if (elapsed := time.perf_counter() - self._shown_at) >= REFRESH_SECONDS:
            speed = (iteration + 1 - self._shown_iteration) * self._batch / elapsed
            text = f"loss {loss:.4g}  lr {rate:.3g}  {speed:,.{0 if speed > 100 else 1}f} images/s"
            self._show(iteration + 1, f"epoch {(iteration + 1) / self._epoch:.1f}  {text}" if self._epoch else text)

    def testing(self, iteration: int, index: int) -> None:
        self._show(iteration, "testing")

    def tested(self, iteration: int, index: int, scores: list[Score]) -> None:
        which = f" #{index}" if len(self._solver.test_nets) > 1 else ""
        shown = ", ".join(f"{score.name} {score.value:.4g}" for score in scores[:MOST_SCORES])
        self._say(f"Iteration {iteration}, test{which}: {shown}{'...' * (len(scores) > MOST_SCORES)}")
        self._show(iteration, "")

    def saved(self, weights: Path, state: Path) -> None:
        self._say(f"Saved {weights} and {state.name}")

    def finished(self, early: bool) -> None:
        seconds = time.perf_counter() - self._started_at
        self._say(f"{'Stopped' if early else 'Finished'} at iteration {self._solver.iter}, after {seconds:.1f} s")

    def after_batch(self, number: int, batches: int, net: Net) -> None:
        if self._task is None:
            self._task = self._progress.add_task("", total=batches)
        if time.perf_counter() - self._shown_at >= REFRESH_SECONDS:
            self._show(number + 1, "batches")

    def evaluated(self, result: Evaluation) -> None:
        self._progress.stop()
        print(f"Scored {result.scored}", *result.scores, sep="\n")

    def timed(self, timing: Timing) -> None:
        self._progress.stop()
        headings = (Column(heading, justify="right") for heading in ("forward, ms", "backward, ms"))
        table = Table("layer", *headings, box=None, caption="-: fused into a neighbour, or nothing to do")
        for name, *times in [*timing.layers, ("whole pass", timing.forward, timing.backward)]:
            table.add_row(name, *(f"{mean:.3f}" if mean else "-" for mean in times))
        plain_console(stderr=False).print(table)

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def _show(self, completed: int, text: str) -> None:
        assert self._task is not None
        self._progress.update(self._task, completed=completed, description=text, refresh=True)
        self._shown_at, self._shown_iteration = time.perf_counter(), completed
