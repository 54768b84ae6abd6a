"""Records a run's figures beside its snapshots: in PREFIX_metrics.csv and, if asked, in PREFIX_tensorboard/."""

import glob
import io
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from netrun.errors import FileError
from netrun.extras import extra
from netrun.formats import metrics
from netrun.formats.files import accessing
from netrun.formats.metrics import ITERATION, LOSS, RATE, SECONDS, SEED, Row
from netrun.formats.outputs import set_aside, write_whole
from netrun.formats.tensorboard import Events
from netrun.logs import log
from netrun.solver.events import Listener, Score
from netrun.solver.solver import Solver

MOST_ROWS = 1000  # of training, where the solver has no `display`


class Metrics(Listener):
    """A row for each display and each test, with the outputs that are single numbers.

    The file holds one unbroken run. Whatever else it held is kept as PREFIX_metrics.previous-N.csv.
    """

    def __init__(self, solver: Solver, prefix: Path, tensorboard: bool = False) -> None:
        if tensorboard:
            extra("tensorboard")
        self.path = Path(f"{prefix}_metrics.csv")
        self._folder = Path(f"{prefix}_tensorboard") if tensorboard else None
        self._solver, self._recording = solver, False
        self._interval = solver.param.display or -(-solver.param.max_iter // MOST_ROWS) or 1
        self._scores: list[Score] = []  # of the last display
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)  # a run that fails never finishes

    def __reduce__(self) -> tuple[type[Listener], tuple[()]]:
        return Listener, ()  # a solver's copy must not write into the original's file

    def started(self, iteration: int) -> None:
        self._files.close()
        self._recording = True
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            rows, stop = self._history(iteration), (str(iteration), self._seed)
            # What a run reports at the iteration where it stops, it reports again when it goes on.
            present = [row for row in _rows_of(self.path) if (row[ITERATION], row.get(SEED)) != stop]
            if self.path.exists() and not (rows and rows == present):
                set_aside(self.path, ".csv")
            if self._folder and self._folder.exists() and not rows:
                set_aside(self._folder)
            self._open(rows)

    def tested(self, iteration: int, index: int, scores: list[Score]) -> None:
        self._record(iteration, _single(scores, index))

    def scored(self, iteration: int, scores: list[Score]) -> None:
        self._scores = scores

    def stepped(self, iteration: int, loss: float, rate: float) -> None:
        if iteration % self._interval == 0:
            self._record(iteration, {RATE: rate, LOSS: loss} | _single(self._scores))

    def final_loss(self, iteration: int, loss: float) -> None:
        self._record(iteration, {LOSS: loss})

    def finished(self, early: bool) -> None:
        self._recording = False
        with self._writing():
            self._files.close()

    @property
    def _seed(self) -> str:
        return str(self._solver.seed)

    def _history(self, iteration: int) -> list[Row]:
        """This run's rows before the iteration. Another run may have set them aside since, so its seed finds them."""
        earlier = self.path.parent.glob(f"{glob.escape(self.path.stem)}.previous-*.csv") if iteration else ()
        paths = [self.path, *sorted(earlier, key=lambda path: (len(path.name), path.name), reverse=True)]
        best, reached = list[Row](), -1
        for path in paths:
            own = [row for row in _rows_of(path, with_notes=True) if row.get(SEED) == self._seed]
            rows = [row for row in own if int(row[ITERATION]) < iteration]
            if rows and int(rows[-1][ITERATION]) > reached:
                best, reached = rows, int(rows[-1][ITERATION])
            if (
                best and reached + abs(self._interval) >= iteration
            ):  # nothing is missing, so the older files need not be read
                break
        return best

    def _open(self, rows: list[Row]) -> None:
        nets = [(None, self._solver.net), *enumerate(self._solver.test_nets)]
        outputs = [metrics.column(name, i) for i, net in nets for name in net.outputs if net.blobs[name].count <= 1]
        spelt = {name.lower(): name for name in outputs}  # a spreadsheet may have changed a heading's case
        rows = [{n if n in outputs else spelt.get(n.lower(), n): cell for n, cell in row.items()} for row in rows]
        # The seed comes last: a row that is cut short then lacks a cell, or is not this run's.
        earlier = (name for row in rows for name in row if name != SEED)
        columns = dict.fromkeys([ITERATION, SECONDS, RATE, LOSS, *outputs, *earlier, SEED])
        metrics.row_writer(text := io.StringIO(), columns, header=True).writerows(rows)
        write_whole(self.path, text.getvalue().encode())
        file = self._files.enter_context(self.path.open("a", 1, "utf-8", newline=""))
        self._writer = metrics.row_writer(file, columns)
        elapsed = float(rows[-1].get(SECONDS, 0)) if rows else 0
        self._clock, self._epoch = time.perf_counter() - elapsed, time.time() - elapsed
        self._events = self._files.enter_context(closing(Events(self._folder))) if self._folder else None
        for row in rows:
            self._show(row)

    def _record(self, iteration: int, figures: dict[str, float]) -> None:
        if self._recording and figures:
            row = {ITERATION: str(iteration), SECONDS: f"{time.perf_counter() - self._clock:.3f}", SEED: self._seed}
            row |= {name: f"{value:.7g}" for name, value in figures.items()}
            with self._writing():
                self._writer.writerow(row)
                self._show(row)

    def _show(self, row: Row) -> None:
        if self._events:
            scalars = ((name.replace(" ", "/", 1), value) for name, value in metrics.figures(row))
            self._events.add(int(row[ITERATION]), self._epoch + float(row.get(SECONDS, 0)), scalars)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """The training matters more than its figures."""
        try:
            with accessing(self.path, "write"):
                yield
        except FileError as error:
            log.warning("%s; training goes on without recording its metrics", error)
            self._recording = False
            with suppress(OSError):
                self._files.close()


def _rows_of(path: Path, with_notes: bool = False) -> list[Row]:
    try:
        return metrics.read_rows(path, with_notes)
    except FileError:  # it is missing, or something else has the name
        return []


def _single(scores: list[Score], test_net: int | None = None) -> dict[str, float]:
    counts = Counter(score.name for score in scores)
    return {metrics.column(score.name, test_net): score.value for score in scores if counts[score.name] == 1}
