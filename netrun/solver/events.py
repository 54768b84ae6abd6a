"""What a solver tells its listeners."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.net import Net
from netrun.parallel.team import Team


class Score(NamedTuple):
    """One value of one of a net's outputs."""

    name: str
    value: float
    loss_weight: float

    def __str__(self) -> str:
        weighted = f" (* {self.loss_weight:g} = {self.loss_weight * self.value:g} loss)" if self.loss_weight else ""
        return f"{self.name} = {self.value:g}{weighted}"


class Scores:
    """The mean of a net's outputs, or of those with these `names`, over several passes."""

    def __init__(self, net: Net, names: Iterable[str] | None = None) -> None:
        self._net, self._names = net, list(net.outputs if names is None else names)
        self._sums: dict[str, NDArray[np.float64]] = {}  # for each output: its weighted sums, and their weights

    def add(self, weight: float = 1) -> "Scores":
        """Count the last pass. An output that is shorter this time, as for a short batch, adds to the first values."""
        for name in self._names:
            values = self._net.blobs[name].values.read().ravel()
            self._count(name, np.stack([weight * values.astype(float), np.full(values.size, weight)]))
        return self

    def share(self, team: Team) -> "Scores":
        """Count the passes of every rank."""
        everyone, self._sums = team.gather(self._sums), {}
        for sums in everyone:
            for name, more in sums.items():
                self._count(name, more)
        return self

    def _count(self, name: str, more: NDArray[np.float64]) -> None:
        sums, size = self._sums.get(name, np.zeros((2, 0))), more.shape[1]
        if size > sums.shape[1]:
            sums = self._sums[name] = np.pad(sums, [(0, 0), (0, size - sums.shape[1])])
        sums[:, :size] += more

    def means(self) -> list[Score]:
        weights = self._net.blob_loss_weights
        return [
            Score(name, mean, weights[name])
            for name, (total, count) in self._sums.items()
            for mean in (total / count).tolist()
        ]


class Listener:
    """An observer of training. Override the events of interest, and add the object to `solver.listeners`."""

    def started(self, iteration: int) -> None:
        """`solve` begins."""

    def testing(self, iteration: int, index: int) -> None: ...

    def tested(self, iteration: int, index: int, scores: list[Score]) -> None: ...

    def scored(self, iteration: int, scores: list[Score]) -> None:
        """The training net's outputs, just before `stepped`, where a display is due."""

    def stepped(self, iteration: int, loss: float, rate: float) -> None:
        """The loss is the mean over the last average_loss iterations."""

    def saved(self, weights: Path, state: Path) -> None: ...

    def final_loss(self, iteration: int, loss: float) -> None: ...

    def finished(self, early: bool) -> None: ...
