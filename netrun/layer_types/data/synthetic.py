"""The layer that `--synthetic` puts in place of a data layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.layer_types.data.inputs import DummyData
from netrun.layer_types.fillers import fill
from netrun.plan.graph import Value


class SyntheticData(DummyData):
    """Like DummyData, but the same batch at every pass. Where a filler's max is above 1, it draws whole numbers."""

    may_be_constant = False
    _batch: Sequence[NDArray[Any]] = ()

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        self._batch = self._batch or [
            self._draw(top) for top, (filler, _) in enumerate(self._tops) if filler.type != "constant"
        ]
        return self._batch

    def _draw(self, top: int) -> NDArray[Any]:
        filler, shape = self._tops[top]
        drawn = np.asarray(fill(filler, self._own(shape), randomness.derive(self.context.seed, top)))
        return np.minimum(np.floor(drawn), filler.max - 1) if filler.max > 1 else drawn
