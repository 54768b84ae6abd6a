"""Which layers gradients reach, by Caffe's rules.

Inside a plan the ops work this out for themselves; this is for the blobs that cross from one stage to another.
"""

import itertools
from collections.abc import Container
from typing import Any

from netrun.net.definition.declared_parameters import DeclaredParameters
from netrun.net.definition.wiring import Wiring


class Flow:
    """Which layers have a backward pass, and which blobs it sends gradients to."""

    def __init__(self, wiring: Wiring, parameters: DeclaredParameters[Any, Any]) -> None:
        forced, learning, wanting = wiring.force_backward, [], set[str]()
        self.down: list[list[bool]] = []  # for each layer: which of its bottoms want a gradient
        for wired in wiring.layers:
            flags = wired.layer.definition.propagate_down or [name in wanting for name in wired.bottoms]
            self.down.append([forced or flag for flag in flags])
            learning.append(any(self.down[-1]) or any(forced or p.lr_mult for p, _ in parameters.of(wired)))
            (wanting.update if learning[-1] else wanting.difference_update)(wired.tops)

        self.runs = [False] * len(wiring.layers)  # whether each layer has a backward pass
        self._wiring, self._learning, self._reached = wiring, learning, dict[int, frozenset[str]]()
        self._go_back(set(wiring.stage_stops))

    def reached(self, stop: int) -> frozenset[str]:
        """The blobs that the layers from `stop` on send gradients to."""
        if stop not in self._reached:  # only partial passes ask for more than the stages' stops
            self._go_back(range(len(self.runs) + 1))
        return self._reached[stop]

    def _go_back(self, stops: Container[int]) -> None:
        wiring, reached, outputs = self._wiring, set[str](), set(self._wiring.outputs)
        for index, wired in reversed(list(enumerate(wiring.layers))):
            if index + 1 in stops:
                self._reached[index + 1] = frozenset(reached)
            given = any(wired.loss_weights) or (wiring.force_backward and not outputs.isdisjoint(wired.tops))
            self.runs[index] = self._learning[index] and (given or not reached.isdisjoint(wired.tops))
            reached.difference_update(wired.tops)
            if self.runs[index]:
                reached.update(itertools.compress(wired.bottoms, self.down[index]))
