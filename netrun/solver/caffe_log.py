"""Reports training in the words of Caffe's log, which existing parsers look for."""

import time
from pathlib import Path
from typing import Any

from netrun.formats.schema import Message
from netrun.logs import log
from netrun.solver.events import Listener, Score


class CaffeLog(Listener):
    def __init__(self, param: Message, name: str) -> None:
        self.param, self._name = param, name
        self._last: tuple[int, float] | None = None  # the iteration and time of the last display
        self._scores: list[Score] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"param": None}  # the copy's solver gives it its own

    def started(self, iteration: int) -> None:
        log.info("Solving %s", self._name)
        log.info("Learning Rate Policy: %s", self.param.lr_policy)

    def testing(self, iteration: int, index: int) -> None:
        log.info("Iteration %d, Testing net (#%d)", iteration, index)

    def tested(self, iteration: int, index: int, scores: list[Score]) -> None:
        if self.param.test_compute_loss:
            log.info("Test loss: %g", sum(score.value * score.loss_weight for score in scores))
        for number, score in enumerate(scores):
            log.info("    Test net output #%d: %s", number, score)

    def scored(self, iteration: int, scores: list[Score]) -> None:
        self._scores = scores

    def stepped(self, iteration: int, loss: float, rate: float) -> None:
        display = self.param.display
        if not display or iteration % display:
            return
        now = time.perf_counter()
        before, then = self._last or (iteration, now)
        self._last, speed = (iteration, now), (iteration - before) / (now - then or 1)
        log.info("Iteration %d (%g iter/s, %gs/%d iters), loss = %g", iteration, speed, now - then, display, loss)
        for number, score in enumerate(self._scores):
            log.info("    Train net output #%d: %s", number, score)
        log.info("Iteration %d, lr = %g", iteration, rate)

    def saved(self, weights: Path, state: Path) -> None:
        kind = "HDF5" if weights.suffix == ".h5" else "binary proto"
        log.info("Snapshotting to %s file %s", kind, weights)
        log.info("Snapshotting solver state to %s file %s", kind, state)

    def final_loss(self, iteration: int, loss: float) -> None:
        log.info("Iteration %d, loss = %g", iteration, loss)

    def finished(self, early: bool) -> None:
        log.info("Optimization stopped early." if early else "Optimization Done.")
