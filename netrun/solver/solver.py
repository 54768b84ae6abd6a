"""The training loop."""

import copy
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from netrun import randomness
from netrun.backends import Backend, default_backend
from netrun.data.batches import Place
from netrun.errors import DivergenceError, FileError, located, require
from netrun.formats.blobs import StoredArray
from netrun.formats.caffemodel import read_weights
from netrun.formats.files import PathLike
from netrun.formats.hdf5_snapshots import check_names
from netrun.formats.prototxt import SolverDefinition, read_solver
from netrun.formats.schema import Message
from netrun.formats.solverstate import (
    Carried,
    SolverState,
    check_weights,
    checksum_of,
    read_run,
    read_state,
    write_state,
)
from netrun.layer_types.source import Source
from netrun.logs import log
from netrun.net import Net
from netrun.net.executor import Reduction
from netrun.net.report import Report
from netrun.parallel.replica import Replica
from netrun.parallel.team import Team
from netrun.plan.ops import Rule
from netrun.solver import settings
from netrun.solver.attributes import ReadOnly, Setting
from netrun.solver.caffe_log import CaffeLog
from netrun.solver.classes import require_same_classes
from netrun.solver.events import Listener, Scores
from netrun.solver.experiment import Experiment
from netrun.solver.schedule import Schedule
from netrun.solver.snapshots import SnapshotFiles, Write
from netrun.solver.testing import score
from netrun.solver.update import Update


class Pass(NamedTuple):
    """A forward pass that a device may still be working on."""

    report: Report
    name_samples: list[Callable[[int], str]]  # from each data layer: names a sample of its batch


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
        nets: Sequence[settings.NetChoice] | None = None,
    ) -> None:
        definition = solver_file if isinstance(solver_file, SolverDefinition) else read_solver(solver_file)
        self._definition, p = definition, definition.message
        asked = settings.rule_of(definition)
        self._rule = asked if self.own_rule is None else self.own_rule
        if self.rule != asked and p.HasField("type"):
            log.warning("%s asks for %s, but %sSolver runs its own rule", definition.path, asked.name, self.rule.name)
        settings.check(definition, self.rule)
        keep = None if p.debug_info else keep
        self._iter = 0
        self._seed = p.random_seed if p.random_seed >= 0 else randomness.new_seed()
        self.stop_requested = self.snapshot_requested = False  # for signal handlers and listeners to set

        backend = backend or default_backend(training=True)
        choices, built = nets or settings.nets(definition), list[Net]()
        require_same_classes(choices[0], choices[1:])
        for index, (net, phase, level, stages) in enumerate(choices):
            own_keep, share = (keep, None) if not built else (None if keep is None else (), built[0])
            seed = randomness.derive(self.seed, index)
            built.append(Net(net, phase, None, level, stages, keep=own_keep, share=share, seed=seed, backend=backend))
        self._nets = built
        self.replica = Replica(built, split_batch)
        self.experiment = Experiment(definition, choices)
        self.load_weights(*settings.weights(definition))

        self.listeners: list[Listener] = [] if self.replica.rank else [CaffeLog(p, self.net)]
        self._schedule, self.snapshots = Schedule(p), SnapshotFiles(definition)
        self._leave_update = keep is None
        self._update, self._applied = self._new_update(), copy.copy(p)  # the settings that are in effect
        self._losses: deque[float] = deque(maxlen=p.average_loss)
        self._pending: deque[tuple[int, float, list[Pass]]] = deque()  # (iteration, rate, its passes)
        self._callbacks: list[tuple[Callable[[], None], Callable[[], None]]] = []
        self._readers = self.net.wiring.of_type(Source)
        self._before_sums = 0  # how many of the callbacks see this rank's own gradients
        self._saved_at: int | None = None
        self._can_save = False  # whether that has been looked into

    # What the solver is made of cannot be replaced.
    param = ReadOnly[Message](lambda self: self._definition.message)
    rule = ReadOnly[Rule](lambda self: self._rule)
    net = ReadOnly[Net](lambda self: self._nets[0])
    test_nets = ReadOnly[list[Net]](lambda self: self._nets[1:])

    # Fields of `param` that scripts also set on the solver itself.
    base_lr, lr_policy, gamma, power, stepsize, iter_size, max_iter = (Setting() for _ in range(7))
    momentum, momentum2, weight_decay, clip_gradients, display, test_interval = (Setting() for _ in range(6))

    @property
    def lr(self) -> float:
        """The rate of the next iteration. Setting it scales base_lr, and the policy goes on from there."""
        return self.param.base_lr * self._rate_factor()

    @lr.setter
    def lr(self, rate: float) -> None:
        factor, policy = self._rate_factor(), self.param.lr_policy
        base = rate / factor if 0 < factor < math.inf else math.nan
        require(
            abs(base) < np.finfo(np.float32).max,
            f'no base_lr gives the rate {rate} at iteration {self.iter} of lr_policy "{policy}"; set that to "fixed"',
        )
        self.param.base_lr = base

    @property
    def iter(self) -> int:
        """How many iterations are done. Setting it moves the schedule, but not the data."""
        return self._iter

    @iter.setter
    def iter(self, iteration: int) -> None:
        require(0 <= operator.index(iteration) < 2**31, f"the iteration must be from 0 to 2**31 - 1, not {iteration}")
        self._iter, self._saved_at = operator.index(iteration), None
        self._schedule.jump(self._iter)

    @property
    def seed(self) -> int:
        """What every random draw from now on depends on."""
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = operator.index(seed)
        for index, net in enumerate(self._nets):
            net.wiring.reseed(randomness.derive(self._seed, index))

    def share_weights(self, net: Net) -> None:
        """Makes another net use the training net's weights."""
        net.share_with(self.net)

    def load_weights(self, *paths: PathLike) -> None:
        """Into the training net, and into any layers that only a test net has."""
        self.net.copy_from(*paths)
        self.experiment.add_weights(paths)
        for net, path in itertools.product(self.test_nets, paths):
            if net.params.keys() - self.net.params.keys():
                net.parameters.load(read_weights(path), str(path))

    def join(self, team: Team) -> None:
        """Train together with the other ranks from now on, starting from rank 0's weights, seed and data."""
        facts = {
            "solver or net": self.experiment.digest,
            "rule": self.rule,
            "max_iter": self.param.max_iter,
            "iteration": self.iter,
        }
        self.replica.join(team, facts, every_gradient=self.param.clip_gradients >= 0)
        self.seed = team.first(self.seed)
        for _, layer in self._sources():
            layer.loader.seek(team.first(layer.loader.place), layer.context.seed)
        self.take_first_weights()

    def take_first_weights(self) -> None:
        """Copy rank 0's to every rank. Statistics that a snapshot has restored stay each rank's own."""
        self.replica.take_first_weights(statistics=not self.snapshots.resumed)

    def add_callback(
        self, on_start: Callable[[], None] | Reduction, on_gradients_ready: Callable[[], None] = lambda: None
    ) -> None:
        """Call these in every iteration: before its passes, and between them and the update.

        The gradients are summed over the ranks first or, given an NCCL, at its place among the callbacks.
        """
        if isinstance(on_start, Reduction):
            self._before_sums = len(self._callbacks)
        else:
            self._callbacks.append((on_start, on_gradients_ready))

    def apply_update(self) -> None:
        """Finish an iteration whose passes the caller has run, from the parameters' diffs."""
        self._take_up_settings()
        with self.net.synchronised():
            self._sum_gradients()
            self._update.apply(self._schedule.advance(self.iter), self.iter)
        self._iter += 1

    @property
    def epoch_length(self) -> float | None:
        """The iterations in which all the ranks together read the first data layer's records once."""
        lengths = (layer.records / layer.loader.whole_batch for layer in self.net.wiring.of_type(Source))
        return next((length / self.param.iter_size for length in lengths), None)

    def step(self, iters: int) -> None:
        """Run this many iterations, with the tests and snapshots that fall due."""
        p, stop = self.param, self.iter + iters
        self._take_up_settings()
        if p.snapshot and not self._can_save:
            self._check_saving()
        try:
            stopping = self._stopping()
            while self.iter < stop and not stopping:
                if self._due(p.test_interval) and (self.iter or p.test_initialization) and not self._test():
                    break
                self._iterate()
                stopping, saving = self._on_any_rank(self.stop_requested, self.snapshot_requested)
                if self._due(p.snapshot) or saving:
                    self.snapshot_requested = False
                    self._snapshot_together()
                    stopping = self._stopping()
            self._settle()
        finally:
            self._pending.clear()

    def solve(self, resume_file: PathLike | None = None) -> None:
        """Train until max_iter, or until `stop_requested` is set; a run that is stopped always leaves a snapshot."""
        p = self.param
        if resume_file is not None:
            self.restore(resume_file)
        self._take_up_settings()
        if p.snapshot or p.snapshot_after_train:
            self._check_saving()
            if not self.replica.rank:
                count = 1 + (max(p.max_iter - self.iter - 1, 0) // abs(p.snapshot) if p.snapshot else 0)
                self.snapshots.rehearse(max(p.max_iter, self.iter), self._writer((), 1, 0), count)
        for listener in self.listeners:
            listener.started(self.iter)
        self.step(p.max_iter - self.iter)
        if (self._stopping() or p.snapshot_after_train) and self._saved_at != self.iter:
            self._snapshot_together()
        # The test comes first, as a training pass would move BatchNorm's statistics on from the snapshot's.
        if not self._stopping() and self._due(p.test_interval):
            self._test()
        if (early := self._stopping()) and self._saved_at != self.iter:
            self._snapshot_together()
        if not early and self._due(p.display):
            with self.net.synchronised():
                self.net.executor.moment = self.iter, 0
                loss = self._mean_loss([self._forward()], self.iter)
            for listener in self.listeners:
                listener.final_loss(self.iter, loss)
        self.stop_requested = False
        for listener in self.listeners:
            listener.finished(early)

    def snapshot(self) -> None:
        """Write PREFIX_iter_N.caffemodel and .solverstate, unless the weights are no longer finite.

        Of several ranks, rank 0 does this alone, with its own statistics.
        """
        self._settle()
        self._take_up_settings(updating=False)
        if not self.replica.rank:
            self._write(self.replica.carried(statistics=False), 1)
        if self.replica.size == 1:
            self._saved_at = self.iter

    def restore(self, path: PathLike) -> None:
        """Continue from a solverstate, netrun's or Caffe's, whatever number of ranks wrote it."""
        state, run = self._whole(path), read_run(path)
        shapes = [array.shape for array in self._update.history]
        if state.solver_type not in (None, self.rule.name):
            raise FileError(f"{path} is from a solver of the type {state.solver_type}, not {self.rule.name}")
        if len(state.history) != len(shapes) or not all(map(StoredArray.fits, state.history, shapes)):
            raise FileError(f"{path} is from another net or type of solver: its history does not match the weights")
        with located(str(path)):
            self.net.copy_from(state.weights)
        for array, stored in zip(self._update.history, state.history, strict=True):
            self.net.parameters.backend.write(array, stored.values.reshape(array.shape))
        self.replica.put_back(state.carried if state.ranks == self.replica.size else ())
        self.iter, self._schedule.steps = state.iteration, state.schedule_steps
        self.net.parameters.backend.adopt(state.choices)
        self.experiment.take_weights_of(run)
        # With other settings, this is a branch: a run of its own, which takes none of the trunk's files for its own.
        same = state.origin is not None and not self.experiment.differences(run)
        branch = self.experiment.origin(state.origin or self.seed, self.iter)
        self.snapshots.resume(Path(path), self.iter, run.origin if same else branch)
        self._saved_at = None
        self._losses.clear()
        if state.seed is not None:
            self.seed = state.seed
        for key, layer in self._sources():
            if key in state.places:
                layer.loader.seek(Place(*state.places[key]), layer.context.seed)
            elif key[0] == 0:
                layer.skip_to(self.iter * self.param.iter_size * layer.loader.whole_batch)

    def newest_snapshot(self, weights: Sequence[PathLike] = ()) -> Path | None:
        """Returns the solverstate to resume from: one of this experiment, begun from `weights` if they are given."""
        return self.snapshots.newest(lambda run: self.experiment.differences(run, weights), self._whole)

    def _whole(self, path: PathLike) -> SolverState:
        """Reads a solverstate, and makes sure that neither it nor its caffemodel is cut short or damaged."""
        state = read_state(path)
        with located(str(path)):
            check_weights(state)
            if state.weights_checksum is None:  # a file that is cut between two layers or blobs can still be parsed
                layers, owners = read_weights(state.weights), self.net.parameters.owned
                missing = [p.owner.layer.name for p in owners if p.owner.layer.name not in layers]
                if missing and layers.keys() <= self.net.params.keys():
                    raise FileError(f"{state.weights} is cut short, or of another net: it lacks {missing[0]!r}")
                if len(state.history) < len(self._update.history):
                    raise FileError("it is cut short, or from another net or type of solver: its history is too short")
        return state

    def _check_saving(self) -> None:
        if self.snapshots.hdf5:
            with located(f"{self.net.path}: the snapshot_format is HDF5"):
                check_names([(p.owner.layer.name, p.slot) for p in self.net.parameters.owned])
        else:
            self.net.check_saveable(self.param.snapshot_diff, self.rule.histories)
        if not self.replica.rank:
            self.snapshots.check_folder()
        self._can_save = True

    def _rate_factor(self) -> float:
        self._take_up_settings()
        return self._schedule.factor(self.iter)

    def _take_up_settings(self, updating: bool = True) -> None:
        """Puts into effect what a script has changed in `param`, or raises an error."""
        p, before = self.param, self._applied
        if p != before:
            changed = settings.check_changes(before, self._definition, self.rule)
            if changed & settings.OF_THE_UPDATE:
                update, backend = self._new_update(), self.net.parameters.backend
                for new, old in zip(update.history, self._update.history, strict=True):
                    backend.write(new, backend.read(old))
                self._update = update
            if changed & {"snapshot_prefix", "snapshot_format", "snapshot_diff"}:
                self.snapshots.follow(self._definition)
                self._can_save = False
            if changed & {"lr_policy", "stepvalue"}:
                self._schedule.jump(self.iter)
            if "clip_gradients" in changed:
                require(self.replica.size == 1, "clip_gradients cannot change while several ranks train")
            self._losses, self._applied = deque(self._losses, p.average_loss), copy.copy(p)
        if updating:
            settings.require_policy(self._definition)

    def _new_update(self) -> Update:
        p = copy.copy(self.param)
        p.delta = p.delta or float(np.finfo(np.float32).tiny)  # so that a gradient of 0 gives a step of 0, not 0 / 0
        return Update(p, self.rule, self.net.parameters, self._leave_update)

    def _due(self, interval: int) -> bool:
        return interval != 0 and self.iter % interval == 0

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        """A signal may set a flag at any moment, so the ranks act only on what they have told each other."""
        return [any(each) for each in zip(*self.replica.team.gather(flags), strict=True)]

    def _stopping(self) -> bool:
        return self._on_any_rank(self.stop_requested)[0]

    def _iterate(self) -> None:
        executor, buckets, reports = self.net.executor, self.replica.buckets, []
        for on_start, _ in self._callbacks:
            on_start()
        self._take_up_settings()
        bind = buckets.bind if buckets and buckets.overlaps and not self._before_sums else None
        with self.net.synchronised(self.param.debug_info and self._due(self.param.display)):
            executor.moment = self.iter, 0
            for batch in range(self.param.iter_size):
                reports.append(self._forward())
                executor.backward(executor.all_layers, batch > 0, bind if batch == self.param.iter_size - 1 else None)
            self._gradients_ready(self._callbacks[: self._before_sums])
            self._sum_gradients()
            self._gradients_ready(self._callbacks[self._before_sums :])
            if self._callbacks:
                self._take_up_settings()
            rate = self._schedule.advance(self.iter)
            self._update.apply(rate, self.iter)
        self._pending.append((self.iter, rate, reports))
        # A display reads the net's outputs, so it cannot come late.
        self._settle(0 if self._due(self.param.display) else executor.backend.lag)
        self._iter += 1

    def _gradients_ready(self, callbacks: Sequence[tuple[Callable[[], None], Callable[[], None]]]) -> None:
        for _, on_gradients_ready in callbacks:
            self.net.parameters.leave()
            on_gradients_ready()
            self.net.parameters.enter()

    def _sum_gradients(self) -> None:
        if self.replica.buckets:
            self.replica.buckets.finish()

    def _settle(self, lag: int = 0) -> None:
        """Check and announce all but the last `lag` iterations, which a device may still be working on."""
        while len(self._pending) > lag:
            iteration, rate, reports = self._pending.popleft()
            loss = self._mean_loss(reports, iteration)
            if self.param.display and iteration % self.param.display == 0:
                scores = Scores(self.net).add(self.replica.weight).share(self.replica.team).means()
                for listener in self.listeners:
                    listener.scored(iteration, scores)
            for listener in self.listeners:
                listener.stepped(iteration, loss, rate)

    def _mean_loss(self, passes: Sequence[Pass], iteration: int) -> float:
        """Over these passes, the ranks, and the last average_loss iterations."""
        own = sum(self._checked(each, iteration, each is passes[-1] and not self._pending) for each in passes)
        own /= len(passes)
        self._losses.append(sum(self.replica.team.gather(own * self.replica.weight)))
        return sum(self._losses) / len(self._losses)

    def _forward(self) -> Pass:
        report = self.net.executor.forward(self.net.executor.all_layers)
        return Pass(report, [layer.name_sample for layer in self._readers if layer.name_sample])

    def _checked(self, done: Pass, iteration: int, newest: bool) -> float:
        """Returns the pass's loss. Only the `newest` pass's blobs are still there to be searched for a fault."""
        loss = done.report.wait()
        if math.isfinite(loss):
            return loss
        # The update has left the weights as they were.
        spans = (" to ".join(dict.fromkeys([name(0), name(-1)])) for name in done.name_samples)
        batch = "".join(f". The batch was from {span}" for span in itertools.islice(spans, 1))
        if place := newest and self.net.executor.first_not_finite():
            what, hint = f"{place}: its output is not finite, which makes the loss {loss}", ""
        else:
            what, hint = f"{self.net.path}: the loss is {loss}", ". Later passes had run by the time that this showed"
            hint = f"{hint}; with `display: 1` and `iter_size: 1`, the layer is named" * (not newest)
        raise DivergenceError(_diverged(what, iteration) + batch + hint)

    def _test(self) -> bool:
        """Whether the tests ran to their end. If not, their data and states are put back."""
        self._settle()
        if not self.test_nets:
            return True
        places = [(layer.loader, layer.loader.place) for (net, _), layer in self._sources() if net]
        carried = self.replica.carried(statistics=True)
        with self.replica.averaged():
            finished = all(self._test_one(index) for index in range(len(self.test_nets)))
        if not finished:
            self.replica.put_back(carried)
            for loader, place in places:
                loader.seek(place, loader.seed)
        return finished

    def _test_one(self, index: int) -> bool:
        for listener in self.listeners:
            listener.testing(self.iter, index)
        net, batches = self.test_nets[index], self.param.test_iter[index]
        scores = score(net, batches, self.iter, self.replica.team, lambda: self.stop_requested)
        if scores is not None:
            for listener in self.listeners:
                listener.tested(self.iter, index, scores)
        return scores is not None

    def _snapshot_together(self) -> None:
        self._settle()
        team = self.replica.team
        carried = team.gather(self.replica.carried(statistics=team.size > 1))
        with self.replica.averaged():
            if not self.replica.rank:
                self._write(list(itertools.chain.from_iterable(carried)), team.size)
        self._saved_at = self.iter

    def _write(self, carried: Sequence[Carried], ranks: int) -> None:
        for parameter in self.net.parameters.owned:
            if not np.isfinite(parameter.values.read()).all():
                raise DivergenceError(_diverged(f"{parameter.owner.place}: its weights are not finite", self.iter))
        origin = self.snapshots.claim(self.experiment.origin(self.seed))
        self.snapshots.write(self.iter, self._writer(carried, ranks, origin))
        for listener in self.listeners:
            listener.saved(*self.snapshots.paths(self.iter))

    def _writer(self, carried: Sequence[Carried], ranks: int, origin: int) -> Write:
        backend, files = self.net.parameters.backend, self.snapshots

        def write(weights: Path, path: Path) -> None:
            (self.net.save_hdf5 if files.hdf5 else self.net.save)(weights, self.param.snapshot_diff)
            state = SolverState(
                iteration=self.iter,
                weights=files.paths(self.iter)[0],
                history=[StoredArray(backend.read(array), four_axes=False) for array in self._update.history],
                schedule_steps=self._schedule.steps,
                solver_type=self.rule.name,
                seed=self.seed,
                places={key: layer.loader.place for key, layer in self._sources()},
                carried=carried,
                ranks=ranks,
                settings=randomness.derive(self.seed, self.experiment.digest),
                origin=origin,
                experiment=self.experiment.hashes,
                choices=backend.choices(),
                weights_checksum=checksum_of(weights),
            )
            write_state(path, state)

        return write

    def _sources(self) -> Iterator[tuple[tuple[int, str], Source]]:
        for index, net in enumerate(self._nets):
            for wired in net.wiring.layers:
                if isinstance(wired.layer, Source):
                    yield (index, wired.label), wired.layer


def _diverged(what: str, iteration: int) -> str:
    return f"{what} at iteration {iteration}; try a lower base_lr, or check the data's scale"
