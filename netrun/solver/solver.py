"""The training loop."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar

import numpy as np

from netrun import randomness
from netrun.backends import Backend, default_backend
from netrun.data.batches import Place
from netrun.errors import DivergenceError, FileError, located
from netrun.formats.blobs import StoredArray
from netrun.formats.caffemodel import read_weights
from netrun.formats.files import PathLike, resolve
from netrun.formats.prototxt import SolverDefinition, read_solver
from netrun.formats.solverstate import SolverState, read_state, write_state
from netrun.layer_types.source import Source
from netrun.logs import log
from netrun.net import Net
from netrun.net.report import Report
from netrun.plan.ops import Rule
from netrun.solver import settings
from netrun.solver.caffe_log import CaffeLog
from netrun.solver.events import Listener, Scores
from netrun.solver.schedule import Schedule
from netrun.solver.snapshots import SnapshotFiles
from netrun.solver.update import Update


class Solver:
    """Trains by the rule that the file names, or by a subclass's own. `keep` is as for the training Net."""

    own_rule: ClassVar[Rule | None] = None

    def __init__(
        self,
        solver_file: PathLike | SolverDefinition,
        *,
        keep: Collection[str] | None = None,
        backend: Backend | None = None,
    ) -> None:
        definition = solver_file if isinstance(solver_file, SolverDefinition) else read_solver(solver_file)
        self.param = p = definition.message
        asked = settings.rule_of(definition)
        self.rule = asked if self.own_rule is None else self.own_rule
        if self.rule != asked and p.HasField("type"):
            log.warning("%s asks for %s, but %sSolver runs its own rule", definition.path, asked.name, self.rule.name)
        settings.check(definition, self.rule)
        keep = None if p.debug_info else keep
        self.iter = 0
        self.seed = p.random_seed if p.random_seed >= 0 else randomness.new_seed()
        self.stop_requested = self.snapshot_requested = False  # for signal handlers and listeners to set

        backend = backend or default_backend(training=True)
        nets: list[Net] = []
        for index, (net, phase, level, stages) in enumerate(settings.nets(definition)):
            own_keep, share = (keep, None) if not nets else (None if keep is None else (), nets[0])
            seed = randomness.derive(self.seed, index)
            nets.append(Net(net, phase, None, level, stages, keep=own_keep, share=share, seed=seed, backend=backend))
        self.net: Net = nets[0]
        self.test_nets: list[Net] = nets[1:]
        with located(definition.place("weights")):
            paths = [resolve(name.strip(), definition.path) for names in p.weights for name in names.split(",")]
        self.load_weights(*paths)

        self.listeners: list[Listener] = [CaffeLog(p, self.net)]
        self._schedule, self._files = Schedule(p), SnapshotFiles(definition)
        self._update = Update(p, self.rule, self.net.parameters, leave_update=keep is None)
        self._losses: deque[float] = deque(maxlen=p.average_loss)
        self._pending: deque[tuple[int, float, list[Report]]] = deque()  # (iteration, rate, its passes)
        self._callbacks: list[tuple[Callable[[], None], Callable[[], None]]] = []
        self._saved_at: int | None = None

    def load_weights(self, *paths: PathLike) -> None:
        """Into the training net, and into any layers that only a test net has."""
        self.net.copy_from(*paths)
        for net, path in itertools.product(self.test_nets, paths):
            if net.params.keys() - self.net.params.keys():
                net.parameters.load(read_weights(path), str(path))

    def add_callback(self, on_start: Callable[[], None], on_gradients_ready: Callable[[], None]) -> None:
        """Call these in every iteration: before its passes, and between them and the update."""
        self._callbacks.append((on_start, on_gradients_ready))

    def apply_update(self) -> None:
        """Finish an iteration whose passes the caller has run, from the parameters' diffs."""
        with self.net.synchronised():
            self._update.apply(self._schedule.advance(self.iter), self.iter)
        self.iter += 1

    def step(self, iters: int) -> None:
        """Run this many iterations, with the tests and snapshots that fall due."""
        p, stop = self.param, self.iter + iters
        try:
            while self.iter < stop and not self.stop_requested:
                if self._due(p.test_interval) and (self.iter or p.test_initialization) and not self._test():
                    break
                self._iterate()
                if self._due(p.snapshot) or self.snapshot_requested:
                    self.snapshot_requested = False
                    self.snapshot()
            self._settle()
        finally:
            self._pending.clear()

    def solve(self, resume_file: PathLike | None = None) -> None:
        """Train until max_iter, or until `stop_requested` is set; a run that is stopped always leaves a snapshot."""
        p = self.param
        if resume_file is not None:
            self.restore(resume_file)
        if p.snapshot or p.snapshot_after_train:
            if not self._files.hdf5:
                self.net.check_saveable(p.snapshot_diff)
            self._files.prepare()
        for listener in self.listeners:
            listener.started(self.iter)
        self.step(p.max_iter - self.iter)
        if (p.snapshot_after_train or self.stop_requested) and self._saved_at != self.iter:
            self.snapshot()
        # The test comes first, as a training pass would move BatchNorm's statistics on from the snapshot's.
        if not self.stop_requested and self._due(p.test_interval):
            self._test()
        if not self.stop_requested and self._due(p.display):
            with self.net.synchronised():
                self.net.executor.moment = self.iter, 0
                self._losses.append(self._checked(self.net.executor.forward(self.net.executor.all_layers), self.iter))
            for listener in self.listeners:
                listener.final_loss(self.iter, sum(self._losses) / len(self._losses))
        early, self.stop_requested = self.stop_requested, False
        for listener in self.listeners:
            listener.finished(early)

    def snapshot(self) -> None:
        """Write PREFIX_iter_N.caffemodel and .solverstate, unless the weights are no longer finite."""
        self._settle()
        backend = self.net.parameters.backend
        for parameter in self.net.parameters.owned:
            if not np.isfinite(parameter.values.read()).all():
                raise DivergenceError(_diverged(f"{parameter.owner.place}: its weights are not finite", self.iter))
        weights, path = self._files.claim(self.iter)
        (self.net.save_hdf5 if self._files.hdf5 else self.net.save)(weights, self.param.snapshot_diff)
        history = [StoredArray(backend.read(array), four_axes=False) for array in self._update.history]
        places = {key: layer.loader.place for key, layer in self._sources()}
        write_state(
            path, SolverState(self.iter, weights, history, self._schedule.steps, self.rule.name, self.seed, places)
        )
        self._saved_at = self.iter
        for listener in self.listeners:
            listener.saved(weights, path)

    def restore(self, path: PathLike) -> None:
        """Continue from a solverstate, netrun's or Caffe's."""
        state, shapes = read_state(path), [array.shape for array in self._update.history]
        if state.solver_type not in (None, self.rule.name):
            raise FileError(f"{path} is from a solver of the type {state.solver_type}, not {self.rule.name}")
        if len(state.history) != len(shapes) or not all(map(StoredArray.fits, state.history, shapes)):
            raise FileError(f"{path} is from another net or type of solver: its history does not match the weights")
        with located(str(path)):
            self.net.copy_from(state.weights)
        for array, stored in zip(self._update.history, state.history, strict=True):
            self.net.parameters.backend.write(array, stored.values.reshape(array.shape))
        self.iter, self._schedule.steps, self._files.resumed = state.iteration, state.schedule_steps, True
        self._losses.clear()
        if state.seed is not None:
            self.seed = state.seed
            for index, net in enumerate([self.net, *self.test_nets]):
                net.wiring.reseed(randomness.derive(self.seed, index))
        for key, layer in self._sources():
            if key in state.places:
                layer.loader.seek(Place(*state.places[key]), layer.context.seed)
            elif key[0] == 0:
                layer.skip_to(self.iter * self.param.iter_size * layer.loader.batch_size)

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _iterate(self) -> None:
        executor, reports = self.net.executor, []
        for on_start, _ in self._callbacks:
            on_start()
        with self.net.synchronised(self.param.debug_info and self._due(self.param.display)):
            executor.moment = self.iter, 0
            for batch in range(self.param.iter_size):
                reports.append(executor.forward(executor.all_layers))
                executor.backward(executor.all_layers, accumulate=batch > 0)
            for _, on_gradients_ready in self._callbacks:
                self.net.parameters.leave()
                on_gradients_ready()
                self.net.parameters.enter()
            rate = self._schedule.advance(self.iter)
            self._update.apply(rate, self.iter)
        self._pending.append((self.iter, rate, reports))
        # A display reads the net's outputs, so it cannot come late.
        self._settle(0 if self._due(self.param.display) else executor.backend.lag)
        self.iter += 1

    def _settle(self, lag: int = 0) -> None:
        """Check and announce all but the last `lag` iterations, which a device may still be working on."""
        while len(self._pending) > lag:
            iteration, rate, reports = self._pending.popleft()
            self._losses.append(sum(self._checked(report, iteration) for report in reports) / len(reports))
            for listener in self.listeners:
                listener.stepped(iteration, sum(self._losses) / len(self._losses), rate)

    def _checked(self, report: Report, iteration: int) -> float:
        loss = report.wait()
        if not math.isfinite(loss):  # the update has left the weights as they were
            place = self.net.executor.first_not_finite() or self.net.path
            raise DivergenceError(
                _diverged(f"{place}: its output is not finite, which makes the loss {loss}", iteration)
            )
        return loss

    def _test(self) -> bool:
        """Whether the tests ran to their end. If not, their data is put back."""
        self._settle()
        places = [(layer.loader, layer.loader.place) for (net, _), layer in self._sources() if net]
        for index, (net, batches) in enumerate(zip(self.test_nets, self.param.test_iter, strict=True)):
            for listener in self.listeners:
                listener.testing(self.iter, index)
            scores, net.executor.moment = Scores(net), (self.iter, 0)
            with net.synchronised():
                for _ in range(batches):
                    if self.stop_requested:
                        for loader, place in places:
                            loader.seek(place, loader.seed)
                        return False
                    net.executor.forward(net.executor.all_layers).wait()
                    scores.add()
            for listener in self.listeners:
                listener.tested(self.iter, index, scores.means())
        return True

    def _sources(self) -> Iterator[tuple[tuple[int, str], Source]]:
        for index, net in enumerate([self.net, *self.test_nets]):
            for wired in net.wiring.layers:
                if isinstance(wired.layer, Source):
                    yield (index, wired.label), wired.layer


def _diverged(what: str, iteration: int) -> str:
    return f"{what} at iteration {iteration}; try a lower base_lr, or check the data's scale"
