"""The training loop."""

import copy
import itertools
import math
import operator
import os
from collections import deque
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from netrun import randomness
from netrun.backends import Backend, default_backend
from netrun.errors import require
from netrun.formats import schema
from netrun.formats.definitions.prototxt import SolverDefinition, read_solver
from netrun.formats.files import PathLike
from netrun.formats.schema import Message
from netrun.formats.weights.caffemodel import read_weights
from netrun.logs import log
from netrun.net import Net
from netrun.net.definition.wiring import NetChoice
from netrun.net.runtime.executor import GradientSum
from netrun.net.runtime.pass_result import Report
from netrun.parallel.replica import Replica
from netrun.parallel.team import Team
from netrun.plan.ops import Rule
from netrun.solver import settings
from netrun.solver.attributes import FixedList, ReadOnly, Setting
from netrun.solver.caffe_log import CaffeLog
from netrun.solver.checkpoints.best import Best, better_of, out_of_patience
from netrun.solver.checkpoints.experiment import Experiment
from netrun.solver.checkpoints.saving import Saver
from netrun.solver.checkpoints.snapshots import SnapshotFiles
from netrun.solver.classes import require_same_classes
from netrun.solver.divergence import finite_loss
from netrun.solver.events import Listener, Score, Scores
from netrun.solver.testing import score
from netrun.solver.training import Training

Callback = Callable[[], None]


class Solver:
    """Trains by the rule that the file names, or by a subclass's own. `keep` is as for the training Net.

    Where it is one of several ranks, `split_batch` divides the batch among them. `nets` replace those in the file.
    """

    own_rule: ClassVar[Rule | None] = None

    def __init__(
        self,
        solver_file: PathLike | SolverDefinition,
        *,
        keep: Collection[str] | None = None,
        backend: Backend | None = None,
        split_batch: bool = False,
        nets: Sequence[NetChoice] | None = None,
    ) -> None:
        definition = solver_file if isinstance(solver_file, SolverDefinition) else read_solver(solver_file)
        p, asked = definition.message, settings.rule_of(definition)
        rule = asked if self.own_rule is None else self.own_rule
        if rule != asked and p.HasField("type"):
            log.warning("%s asks for %s, but %sSolver runs its own rule", definition.path, asked.name, rule.name)
        settings.check(definition, rule)
        keep = None if p.debug_info else keep
        seed = p.random_seed if p.random_seed >= 0 else randomness.new_seed()

        backend = backend or default_backend(training=True)
        choices, built = nets or settings.nets(definition), list[Net]()
        require_same_classes(choices[0], choices[1:])
        for index, (net, phase, level, stages) in enumerate(choices):
            own_keep, share = (keep, None) if not built else (None if keep is None else (), built[0])
            own = randomness.derive(seed, index)
            built.append(Net(net, phase, None, level, stages, keep=own_keep, share=share, seed=own, backend=backend))
        self._training = Training(definition, rule, built, seed, split_batch, leave_update=keep is None)
        self._saver = Saver(self._training, Experiment(definition, choices))
        self._given_nets = list(map(copy.copy, built))  # on which scripts may set any attribute
        self.load_weights(*settings.weights(definition))

        self.stop_requested = self.snapshot_requested = False  # for signal handlers and listeners to set
        self.listeners: list[Listener] = [] if self.replica.rank else [CaffeLog(p, built[0].name)]
        self._pending: deque[tuple[int, float, list[Report] | float]] = deque()  # iteration, rate, passes or loss
        self._callbacks: list[tuple[Callback, Callback]] = []
        self._before_sums = 0  # how many of the callbacks see this rank's own gradients
        self._saved_at: int | None = None

    def __copy__(self) -> "Solver":
        return self  # a shallow copy would share all that it is made of

    def __getstate__(self) -> tuple[dict[str, Any], tuple[Any, ...], tuple[Any, ...]]:
        """The nets copy themselves, so whatever else refers to one goes on to refer to the copy's."""
        t, saver = self._training, self._saver
        require(t.replica.team.size == 1, "a solver that has joined other ranks cannot be copied; take a snapshot")
        t.take_up_settings()
        own = {name: value for name, value in vars(self).items() if name not in ("_training", "_saver")}
        file = t.param.SerializeToString(), t.definition.path, t.definition.text
        records = t.iteration, t.schedule.steps, t.schedule.plateau, t.losses, t.best, saver.files.keep
        progress = records, t.history(), t.average.read(), t.net.parameters.backend.choices()
        return own | {"_pending": deque()}, (file, t.rule, t.seed, t.split, t.leave_update, saver.experiment), progress

    def __setstate__(self, state: tuple[dict[str, Any], tuple[Any, ...], tuple[Any, ...]]) -> None:
        own, ((message, *file), rule, seed, split, leave_update, experiment), progress = state
        vars(self).update(own)
        nets = list(map(_without_attributes, self._given_nets))
        for net in nets[1:]:
            net.share_with(nets[0])
        definition = SolverDefinition(schema.SolverParameter.FromString(message), *file)
        self._training = t = Training(definition, rule, nets, seed, split, leave_update)
        self._saver = Saver(t, experiment)
        records, history, average, choices = progress
        t.iteration, t.schedule.steps, t.schedule.plateau, t.losses, t.best, self.snapshots.keep = records
        t.set_history(history)
        if average:
            t.average.begin(average)
        for listener in self.listeners:
            if isinstance(listener, CaffeLog):
                listener.param = t.param
        t.net.parameters.backend.adopt(choices)

    # What the solver is made of cannot be replaced.
    param = ReadOnly[Message](lambda self: self._training.param)
    rule = ReadOnly[Rule](lambda self: self._training.rule)
    net = ReadOnly[Net](lambda self: self._given_nets[0])
    test_nets = ReadOnly[list[Net]](lambda self: FixedList(self._given_nets[1:]))
    replica = ReadOnly[Replica](lambda self: self._training.replica)
    snapshots = ReadOnly[SnapshotFiles](lambda self: self._saver.files)
    best = ReadOnly[Best | None](lambda self: self._training.best)  # by best_output

    # Fields of `param` that scripts also set on the solver itself.
    base_lr, lr_policy, gamma, power, stepsize, iter_size, max_iter = (Setting() for _ in range(7))
    momentum, momentum2, weight_decay, clip_gradients, display, test_interval = (Setting() for _ in range(6))

    @property
    def lr(self) -> float:
        """The rate of the next iteration. Setting it scales base_lr, and the policy goes on from there."""
        self._ready_to_update()
        return self._training.schedule.rate(self.iter)

    @lr.setter
    def lr(self, rate: float) -> None:
        self._ready_to_update()
        (factor, start), policy = self._training.schedule.line(self.iter), self.param.lr_policy
        base = start + (rate - start) / factor if 0 < factor < math.inf else math.nan
        require(not self.param.min_lr or rate >= self.param.min_lr, f"the rate {rate} is below min_lr")
        require(
            abs(base) < float(np.finfo(np.float32).max),
            f'no base_lr gives the rate {rate} at iteration {self.iter} of lr_policy "{policy}"; set that to "fixed"',
        )
        self.param.base_lr = base

    @property
    def iter(self) -> int:
        """How many iterations are done. Setting it moves the schedule, but not the data."""
        return self._training.iteration

    @iter.setter
    def iter(self, iteration: int) -> None:
        require(0 <= operator.index(iteration) < 2**31, f"the iteration must be from 0 to 2**31 - 1, not {iteration}")
        self._training.iteration, self._saved_at = operator.index(iteration), None
        self._training.schedule.jump(iteration)

    @property
    def seed(self) -> int:
        """What every random draw from now on depends on."""
        return self._training.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        require(0 <= operator.index(seed) < 2**63, f"the seed must be from 0 to 2**63 - 1, not {seed}")
        self._training.reseed(operator.index(seed))

    @property
    def epoch_length(self) -> float | None:
        """The iterations in which all the ranks together read the first data layer's records once."""
        return self._training.epoch_length

    def share_weights(self, net: Net) -> None:
        """Makes another net use the training net's weights."""
        net.share_with(self.net)

    def load_weights(self, *paths: PathLike) -> None:
        """Into the training net, and into any layers that only a test net has."""
        train, *tests = self._training.nets
        train.copy_from(*paths)
        self._training.average.begun = False
        self._saver.experiment.add_weights(paths)
        for net, path in itertools.product(tests, paths):
            if net.params.keys() - train.params.keys():
                net.parameters.load(read_weights(path), str(path))

    def join(self, team: Team) -> None:
        """Train together with the other ranks from now on, starting from rank 0's weights, seed and data."""
        facts = {
            "solver or net": self._saver.experiment.digest,
            "rule": self.rule,
            "max_iter": self.param.max_iter,
            "iteration": self.iter,
        }
        self.replica.join(team, facts, every_gradient=self.param.clip_gradients >= 0)
        self._training.reseed(team.first(self.seed))
        for _, layer in self._training.sources():
            layer.loader.seek(team.first(layer.loader.place), layer.context.seed)
        self.take_first_weights()

    def take_first_weights(self) -> None:
        """Copy rank 0's to every rank. Statistics that a snapshot has restored stay each rank's own."""
        self.replica.take_first_weights(statistics=not self.snapshots.resumed)

    def add_callback(self, on_start: Callback | GradientSum, on_gradients_ready: Callback | None = None) -> None:
        """Call these in every iteration: before its passes, and between them and the update.

        The gradients are summed over the ranks first or, given an NCCL, at its place among the callbacks.
        """
        if isinstance(on_start, GradientSum):
            self._before_sums = len(self._callbacks)
        else:
            self._callbacks.append((on_start, on_gradients_ready or _nothing))

    def apply_update(self) -> None:
        """Finish an iteration whose passes the caller has run, from the parameters' diffs."""
        t = self._training
        self._ready_to_update()
        with t.net.synchronised():
            self._sum_gradients()
            if t.param.lr_policy == "plateau":
                parameters = t.net.parameters
                t.schedule.observe(t.iteration, t.mean_loss(float(parameters.backend.read(parameters.loss_array))))
            t.apply_update(t.schedule.advance(t.iteration))
        t.iteration += 1

    def step(self, iters: int) -> None:
        """Run this many iterations, with the tests and snapshots that fall due."""
        self._step(iters, patient=True)

    def _step(self, iters: int, patient: bool) -> None:
        p, stop = self.param, self.iter + iters
        self._ready_to_update()
        if p.snapshot:
            self._saver.check()
        try:
            stopping = self._stopping()
            while self.iter < stop and not stopping:
                if self._due(p.test_interval) and (self.iter or p.test_initialization) and not self._test(patient):
                    break
                self._iterate()
                stopping, saving, spare = self._on_any_rank(
                    self.stop_requested, self.snapshot_requested, self._spare_due()
                )
                if self._due(p.snapshot) or saving:
                    self.snapshot_requested = False
                    self._snapshot_together()
                    stopping = self._stopping()
                elif spare and self.iter < stop:
                    self._snapshot_together(spare=True)
            self._settle()
        finally:
            self._pending.clear()

    def solve(self, resume_file: PathLike | None = None) -> None:
        """Train until max_iter, the end of `patience`, or `stop_requested`. An early stop leaves a snapshot."""
        p, net = self.param, self._training.net
        if resume_file is not None:
            self.restore(resume_file)
        self._ready_to_update()
        if p.snapshot or p.snapshot_after_train:
            self._saver.rehearse()
        for listener in self.listeners:
            listener.started(self.iter)
        self._step(p.max_iter - self.iter, patient=False)
        if (self._stopping() or p.snapshot_after_train) and self._saved_at != self.iter:
            self._snapshot_together()
        # The test comes first, as a training pass would move BatchNorm's statistics on from the snapshot's.
        if not self._stopping() and (self._due(p.test_interval) or p.best_output):
            self._test(patient=True)
        if (early := self._stopping()) and self._saved_at != self.iter:
            self._snapshot_together()
        if not early and self._due(p.display):
            with net.synchronised():
                net.executor.moment = self.iter, 0
                loss = self._mean_loss([net.executor.forward(net.executor.all_layers)], self.iter)
            for listener in self.listeners:
                listener.final_loss(self.iter, loss)
        self.stop_requested = False
        self.snapshots.drop_spare()
        if self.best and not self.replica.rank:
            log.info("The best test has %s: %s", self.best, self.snapshots.paths(self.best.iteration)[0])
        for listener in self.listeners:
            listener.finished(early)

    def snapshot(self) -> None:
        """Write PREFIX_iter_N.caffemodel and .solverstate, unless the weights are no longer finite.

        Of several ranks, rank 0 does this alone, with its own statistics.
        """
        self._settle()
        if not self.replica.rank:
            self._announce(self._saver.write(self.replica.carried(statistics=False), 1))
        if self.replica.size == 1:
            self._saved_at = self.iter

    def restore(self, path: PathLike) -> None:
        """Continue from a solverstate, netrun's or Caffe's, whatever number of ranks wrote it."""
        self._training.take_up_settings()
        self._saver.restore(os.fsdecode(path))
        self._saved_at = None

    def newest_snapshot(self, weights: Sequence[PathLike] = ()) -> Path | None:
        """Returns the solverstate to resume from: one of this experiment, begun from `weights` if they are given."""
        return self._saver.newest(weights)

    def _ready_to_update(self) -> None:
        self._training.take_up_settings()
        settings.require_policy(self._training.definition)

    def _due(self, interval: int) -> bool:
        return interval != 0 and self._training.iteration % interval == 0

    def _spare_due(self) -> bool:
        t = self._training
        at_risk = t.replica.team.killed_without_warning and (t.param.snapshot or t.param.snapshot_after_train)
        return bool(at_risk) and not t.replica.rank and self._saver.spare_clock.due()

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        """A signal may set a flag at any moment, so the ranks act only on what they have told each other."""
        return [any(each) for each in zip(*self._training.replica.team.gather(flags), strict=True)]

    def _stopping(self) -> bool:
        return self._on_any_rank(self.stop_requested)[0]

    def _iterate(self) -> None:
        t, reports = self._training, list[Report]()
        p, executor, buckets, rate = t.param, t.net.executor, t.replica.buckets, None
        for on_start, _ in self._callbacks:
            on_start()
        t.take_up_settings()
        bind = buckets.bind if buckets and buckets.overlaps and not self._before_sums else None
        try:
            with t.net.synchronised(p.debug_info and self._due(p.display)):
                executor.moment = t.iteration, 0
                for batch in range(p.iter_size):
                    reports.append(executor.forward(executor.all_layers, backward_follows=True))
                    executor.backward(executor.all_layers, batch > 0, bind if batch == p.iter_size - 1 else None)
                self._gradients_ready(self._callbacks[: self._before_sums])
                self._sum_gradients()
                self._gradients_ready(self._callbacks[self._before_sums :])
                outcome: list[Report] | float = reports
                if t.schedule.plateau_ends(t.iteration):  # only then must the host wait for the losses
                    self._settle()
                    outcome = self._observe(reports, t.iteration)
                rate = t.schedule.advance(t.iteration)
                t.apply_update(rate)
            self._pending.append((t.iteration, rate, outcome))
            # A display reads the net's outputs, so it cannot come late.
            self._settle(0 if self._due(p.display) else executor.backend.lag)
        except KeyboardInterrupt:
            t.iteration += rate is not None  # the update runs to its end before Python sees an interrupt
            raise
        t.iteration += 1

    def _gradients_ready(self, callbacks: Sequence[tuple[Callback, Callback]]) -> None:
        for _, on_gradients_ready in callbacks:
            self._training.net.parameters.leave()
            on_gradients_ready()
            self._training.net.parameters.enter()
            self._training.take_up_settings()

    def _sum_gradients(self) -> None:
        if buckets := self._training.replica.buckets:
            buckets.finish()

    def _settle(self, lag: int = 0) -> None:
        """Check and announce all but the last `lag` iterations, which a device may still be working on."""
        t = self._training
        while len(self._pending) > lag:
            iteration, rate, outcome = self._pending.popleft()
            loss = self._observe(outcome, iteration) if isinstance(outcome, list) else outcome
            if t.param.display and iteration % t.param.display == 0:
                scores = Scores(t.net).add(t.replica.weight).share(t.replica.team).means()
                for listener in self.listeners:
                    listener.scored(iteration, scores)
            for listener in self.listeners:
                listener.stepped(iteration, loss, rate)

    def _observe(self, reports: Sequence[Report], iteration: int) -> float:
        """Returns an iteration's mean loss, which the schedule is told."""
        self._training.schedule.observe(iteration, loss := self._mean_loss(reports, iteration))
        return loss

    def _mean_loss(self, reports: Sequence[Report], iteration: int) -> float:
        """Over these passes, the ranks, and the last average_loss iterations."""
        t, newest = self._training, None if self._pending else reports[-1]
        own = sum(finite_loss(t.net, report, iteration, report is newest) for report in reports) / len(reports)
        return t.mean_loss(own)

    def _test(self, patient: bool) -> bool:
        """Runs the tests, and returns whether to train on. Tests that are stopped get their data and states back."""
        self._settle()
        t, results = self._training, list[list[Score]]()
        if not t.nets[1:]:
            return True
        go_back = t.bookmark()
        try:
            with t.replica.averaged(), t.average.applied():
                for index, net in enumerate(t.nets[1:]):
                    if (scores := self._test_one(index, net)) is None:
                        return False
                    results.append(scores)
        finally:
            if len(results) < len(t.nets[1:]):
                go_back()
        earlier, t.best = t.best, better_of(t.best, t.param, self.iter, results[0])
        exhausted = not patient and out_of_patience(t.best, t.param, self.iter)
        if exhausted or t.best is not earlier:  # like every snapshot, this one is from before its iteration's tests
            go_on = t.bookmark()
            go_back()
            self._snapshot_together()
            go_on()
        if exhausted:
            log.info("Stopping, as %d tests in a row have not beaten the best", t.param.patience)
            self.stop_requested = True
        return not exhausted

    def _test_one(self, index: int, net: Net) -> list[Score] | None:
        for listener in self.listeners:
            listener.testing(self.iter, index)
        scores = score(
            net, self.param.test_iter[index], self.iter, self.replica.team, lambda: self.stop_requested, self.param
        )
        if scores is not None:
            for listener in self.listeners:
                listener.tested(self.iter, index, scores)
        return scores

    def _snapshot_together(self, spare: bool = False) -> None:
        self._settle()
        team = self.replica.team
        carried = team.gather(self.replica.carried(statistics=team.size > 1))
        with self.replica.averaged():
            if not self.replica.rank:
                paths = self._saver.write(list(itertools.chain.from_iterable(carried)), team.size, spare)
                if not spare:
                    self._announce(paths)
        if not spare:
            self._saved_at = self.iter

    def _announce(self, snapshot: tuple[Path, Path]) -> None:
        for listener in self.listeners:
            listener.saved(*snapshot)


def _nothing() -> None:
    pass


def _without_attributes(net: Net) -> Net:
    """Returns another name for the net, on which no script has set anything."""
    twin = copy.copy(net)
    for name in [name for name in vars(twin) if not name.startswith("_Net__")]:
        delattr(twin, name)
    return twin
