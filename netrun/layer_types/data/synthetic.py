"""The layer that `--synthetic` puts in place of a data layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun import randomness
from netrun.layer_types.data.inputs import DummyData
from netrun.layer_types.fillers import fill
from netrun.plan.graph import Shape, Value


class SyntheticData(DummyData):
    """Like DummyData, but the same batch at every pass. Where a filler's max is above 1, it draws whole numbers.

    With an annotated_data_param, its second top has boxes.
    """

    options = (*DummyData.options, "annotated_data_param")
    may_be_constant = False
    _batch: Sequence[NDArray[Any]] = ()

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        self._batch = self._batch or [
            self._draw(top) for top, (filler, _) in enumerate(self._tops) if filler.type != "constant"
        ]
        return self._batch

    def _draw(self, top: int) -> NDArray[Any]:
        filler, shape = self._tops[top]
        if top == 1 and self.definition.HasField("annotated_data_param"):
            return _boxes(self._own(self._tops[0][1])[0], self._own(shape), randomness.derive(self.context.seed, top))
        drawn = np.asarray(fill(filler, self._own(shape), randomness.derive(self.context.seed, top)))
        return np.minimum(np.floor(drawn), filler.max - 1) if filler.max > 1 else drawn


def _boxes(images: int, shape: Shape, seed: int) -> NDArray[Any]:
    """AnnotatedData's rows, with up to three boxes of class 1 in each image."""
    rows = np.full(shape, -1, np.float32).reshape(-1, 8)
    used = rows[: 3 * images]
    corners = np.random.default_rng(seed).uniform(0, 0.4, (len(used), 4)) + np.array([0, 0, 0.5, 0.5])
    used[:, 0], used[:, 1], used[:, [2, 7]], used[:, 3:7] = np.arange(len(used)) // 3, 1, 0, corners
    return rows.reshape(shape)
