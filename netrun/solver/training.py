"""The state of a training, which the loop advances and a snapshot stores."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from netrun import randomness
from netrun.errors import require
from netrun.formats.definitions.prototxt import SolverDefinition
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.data.source import Source
from netrun.net import Net
from netrun.parallel.replica import Replica
from netrun.plan.ops import Rule
from netrun.solver import settings
from netrun.solver.checkpoints.best import Best, check_best_output
from netrun.solver.schedule import Schedule
from netrun.solver.update import MovingAverage, Updater


class Training:
    """A solver's state. Of `nets`, the training net is first. With `leave_update`, diffs end as the steps taken."""

    def __init__(
        self, definition: SolverDefinition, rule: Rule, nets: Sequence[Net], seed: int, split: bool, leave_update: bool
    ) -> None:
        self.definition, self.param, self.rule = definition, definition.message, rule
        self.nets, self.net, self.seed, self.iteration = nets, nets[0], seed, 0
        self.split, self.leave_update = split, leave_update
        self.replica, self.schedule = Replica(nets, split), Schedule(self.param)
        settings.count_in_iterations(definition, self.epoch_length)
        check_best_output(definition, nets[1:])
        self.losses: deque[float] = deque()  # the last average_loss of them
        self.best: Best | None = None
        self.average = MovingAverage(self.net.parameters, wanted=self.param.ema_decay > 0)
        self.update = self._new_update()
        self._applied = self.param.SerializeToString()  # the settings in effect; bytes compare faster than messages

    @property
    def epoch_length(self) -> float | None:
        """The iterations in which all the ranks together read the first data layer's records once."""
        lengths = (layer.records / layer.loader.whole_batch for layer in self.net.wiring.of_type(Source))
        return next((length / self.param.iter_size for length in lengths), None)

    def mean_loss(self, own: float) -> float:
        """Takes this rank's next loss. Returns the mean over the ranks and the last average_loss iterations."""
        self.losses.append(sum(self.replica.team.gather(own * self.replica.weight)))
        while len(self.losses) > self.param.average_loss:
            self.losses.popleft()
        return sum(self.losses) / len(self.losses)

    def apply_update(self, rate: float) -> None:
        """Changes the weights by the gradients, in this iteration."""
        if not self.average.begun:
            self.average.begin()
        self.update.apply(rate, self.iteration)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        for index, net in enumerate(self.nets):
            net.wiring.reseed(randomness.derive(seed, index))

    def sources(self) -> Iterator[tuple[tuple[int, str], Source]]:
        """Yields each data layer that has a place in its data, with its net's index and its label."""
        for index, net in enumerate(self.nets):
            for wired in net.wiring.layers:
                if isinstance(wired.layer, Source):
                    yield (index, wired.label), wired.layer

    def bookmark(self) -> Callable[[], None]:
        """Returns a call that puts back what tests change: their places in their data, and the carried states."""
        places = [(layer.loader, layer.loader.place) for (net, _), layer in self.sources() if net]
        carried = self.replica.carried(statistics=True)

        def go_back() -> None:
            self.replica.put_back(carried)
            for loader, place in places:
                loader.seek(place, loader.seed)

        return go_back

    def history(self) -> list[Floats]:
        return list(map(self.net.parameters.backend.read, self.update.history))

    def set_history(self, history: Sequence[Floats]) -> None:
        for array, values in zip(self.update.history, history, strict=True):
            self.net.parameters.backend.write(array, values.reshape(array.shape))

    def take_up_settings(self) -> None:
        """Puts into effect what a script has changed in `param`, or raises an error."""
        if (asked := self.param.SerializeToString()) == self._applied:
            return
        changed = settings.check_changes(self.param.FromString(self._applied), self.definition, self.rule)
        require("clip_gradients" not in changed or self.replica.size == 1, "ranks cannot change clip_gradients")
        if changed & settings.OF_THE_UPDATE:
            update, backend = self._new_update(), self.net.parameters.backend
            for array, values in zip(update.history, self.history(), strict=True):
                backend.write(array, values)
            self.update = update
        if changed & {"lr_policy", "stepvalue"}:
            self.schedule.jump(self.iteration)
        self._applied = asked

    def _new_update(self) -> Updater:
        p = copy.copy(self.param)
        p.delta = p.delta or float(np.finfo(np.float32).tiny)  # so that a gradient of 0 gives a step of 0, not 0 / 0
        if self.rule == Rule.AdamW and not p.HasField("momentum"):
            p.momentum = 0.9
        return Updater(p, self.rule, self.net.parameters, self.leave_update, self.average.memory)
