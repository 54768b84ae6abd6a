"""One rank's copy of a solver's nets: what it shares with the other ranks, and what is its own."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from netrun.formats.weights.solverstate import Carried
from netrun.net import Net
from netrun.parallel.buckets import Buckets
from netrun.parallel.division import divide
from netrun.parallel.sums import sums_on
from netrun.parallel.team import RankError, Team, position
from netrun.plan.graph import Value


class Replica:
    """One rank's nets. `nets` are the training net, then the test nets. Until it joins a team, it exchanges nothing."""

    def __init__(self, nets: Sequence[Net], split: bool) -> None:
        self.rank, self.size, self.team = position.rank, position.count, Team()
        if self.rank >= self.size:
            raise RankError(f"the solver rank is {self.rank}, but the solver count is only {self.size}")
        self._nets, self._share = nets, divide(nets[0], self.rank, self.size, split)
        self._statistics = [parameter for parameter in nets[0].parameters.owned if not parameter.learned]
        self.weight = 1.0  # its part of the team's samples
        self.buckets: Buckets | None = None

    @property
    def batch_factor(self) -> float:
        """How many times larger the whole batch is than this rank's."""
        return self._share.total / self._share.parts

    def join(self, team: Team, facts: dict[str, object], every_gradient: bool) -> None:
        """All ranks must agree on the `facts`."""
        net, backend = self._nets[0], self._nets[0].parameters.backend
        if (team.rank, team.size) != (self.rank, self.size):
            raise RankError("call set_solver_count and set_solver_rank before the solver is built")
        facts = facts | {
            "kind of device": type(backend).__name__,
            "layout of weights": [(p.value.shape, p.order) for p in net.parameters.owned],
        }
        everyone = team.gather(facts)
        for rank, theirs in enumerate(everyone):
            for name in facts:
                if theirs[name] != everyone[0][name]:
                    raise RankError(f"ranks 0 and {rank} differ in their {name}, so they cannot train one net")
        self.team, self.weight = team, 1 / self.batch_factor
        self.buckets = Buckets(net, sums_on(backend, team, self.weight), every_gradient)

    def take_first_weights(self, statistics: bool = True) -> None:
        """Copy rank 0's."""
        parameters = (p for net in self._nets for p in net.parameters.owned if statistics or p.learned)
        for values in dict.fromkeys(parameter.values for parameter in parameters):
            values.write(self.team.first(None if self.rank else np.array(values.read())))

    def carried(self, statistics: bool) -> list[Carried]:
        """A copy of what this rank's passes have left for later ones: recurrent states, and maybe the statistics."""
        found = [
            Carried(self.rank, index, net.wiring.layers[layer].label, slot, False, np.array(backend.read(array)))
            for index, net in enumerate(self._nets)
            for backend in [net.parameters.backend]
            for (layer, slot, _), array in net.parameters.states.items()
        ]
        for p in self._statistics if statistics else ():
            found.append(Carried(self.rank, 0, p.owner.label, p.slot, True, np.array(p.values.read())))
        return found

    def put_back(self, carried: Iterable[Carried]) -> None:
        """Take what is this rank's and fits these nets. The other states start afresh."""
        layers = {(n, wired.label): i for n, net in enumerate(self._nets) for i, wired in enumerate(net.wiring.layers)}
        statistics = {(p.owner.label, p.slot, p.value.shape): p for p in self._statistics}
        for net in self._nets:
            for array in net.parameters.states.values():
                net.parameters.backend.write(array, 0)
        for rank, net_index, label, slot, statistic, values in carried:
            if rank != self.rank or (net_index, label) not in layers:
                continue
            parameters = self._nets[net_index].parameters
            if not statistic:
                parameters.backend.write(
                    parameters.state((layers[net_index, label], slot), Value(values.shape)), values
                )
            elif (label, slot, values.shape) in statistics:
                statistics[label, slot, values.shape].values.write(values)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile, BatchNorm's statistics are the ranks' mean.

        Each then goes on with its own, so that the moments of tests and snapshots change no later bit.
        """
        statistics = self._statistics if self.team.size > 1 else []
        own = [np.array(parameter.values.read()) for parameter in statistics]
        parts = self.team.gather([values.astype(float) * self.weight for values in own])
        for parameter, values in zip(statistics, zip(*parts, strict=True), strict=True):
            parameter.values.write(sum(values))
        try:
            yield
        finally:
            for parameter, before in zip(statistics, own, strict=True):
                parameter.values.write(before)
