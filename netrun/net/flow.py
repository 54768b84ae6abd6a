"""Which layers gradients reach, by Caffe's rules.

Inside a plan the ops work this out for themselves; this is for the blobs that cross from one stage to another.
"""

from netrun.net.parameters import Parameters
from netrun.net.wiring import Wiring


class Flow:
    def __init__(self, wiring: Wiring, parameters: Parameters) -> None:
        forced, learning, wanting = wiring.force_backward, [], set[str]()
        self.down: list[list[bool]] = []  # for each layer: which of its bottoms want a gradient
        for wired in wiring.layers:
            flags = wired.layer.definition.propagate_down or [name in wanting for name in wired.bottoms]
            self.down.append([forced or flag for flag in flags])
            learning.append(any(self.down[-1]) or any(forced or p.lr_mult for p, _ in parameters.of(wired)))
            (wanting.update if learning[-1] else wanting.difference_update)(wired.tops)

        self.runs = [False] * len(wiring.layers)  # whether each layer has a backward pass
        self.reached: dict[int, frozenset[str]] = {}  # by a stage's stop: the blobs that later layers send gradients to
        reached, stops, outputs = set[str](), set(wiring.stage_stops), set(wiring.outputs)
        for index, wired in reversed(list(enumerate(wiring.layers))):
            if index + 1 in stops:
                self.reached[index + 1] = frozenset(reached)
            given = any(wired.loss_weights) or (forced and not outputs.isdisjoint(wired.tops))
            self.runs[index] = learning[index] and (given or not reached.isdisjoint(wired.tops))
            reached.difference_update(wired.tops)
            reached.update(
                name for name, down in zip(wired.bottoms, self.down[index], strict=True) if down and self.runs[index]
            )
