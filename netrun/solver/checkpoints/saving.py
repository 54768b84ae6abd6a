"""Writes a training's state as snapshots, and restores it from one."""

import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netrun import randomness
from netrun.data.batches import Place
from netrun.errors import FileError, located
from netrun.formats.files import PathLike
from netrun.formats.weights import solverstate
from netrun.formats.weights.blobs import StoredArray
from netrun.formats.weights.caffemodel import read_weights
from netrun.formats.weights.hdf5_snapshots import check_names
from netrun.formats.weights.solverstate import Carried, SolverState
from netrun.solver.checkpoints.best import Best
from netrun.solver.checkpoints.experiment import Experiment
from netrun.solver.checkpoints.snapshots import SnapshotFiles, Write
from netrun.solver.checkpoints.spare import SpareClock
from netrun.solver.divergence import diverged
from netrun.solver.schedule import Plateau
from netrun.solver.training import Training


class Saver:
    def __init__(self, training: Training, experiment: Experiment) -> None:
        self._training, self.experiment = training, experiment
        self._files, self._destination = SnapshotFiles(training.definition), self._asked_destination()
        self._checked, self.spare_clock = False, SpareClock()

    @property
    def files(self) -> SnapshotFiles:
        """Where the solver's settings now say that snapshots go."""
        if self._destination != (asked := self._asked_destination()):
            self._files.follow(self._training.definition)
            self._destination, self._checked = asked, False
        return self._files

    def check(self) -> None:
        """Raises an error if the format cannot hold the net, or the folder cannot be written in. This is quick."""
        training, files = self._training, self.files
        if self._checked:
            return
        if files.hdf5:
            with located(f"{training.net.path}: the snapshot_format is HDF5"):
                check_names([(p.owner.layer.name, p.slot) for p in training.net.parameters.owned])
        else:
            histories = training.rule.histories + (training.average.memory is not None)
            training.net.check_saveable(training.param.snapshot_diff, histories)
        if not training.replica.rank:
            files.check_folder()
        self._checked = True

    def rehearse(self) -> None:
        """Meets now whatever would stop the last snapshot."""
        self.check()
        p, now = self._training.param, self._training.iteration
        if not self._training.replica.rank:
            count = 1 + (max(p.max_iter - now - 1, 0) // abs(p.snapshot) if p.snapshot else 0)
            self.files.rehearse(max(p.max_iter, now), self._writer((), 1, 0), count)

    def write(self, carried: Sequence[Carried], ranks: int, spare: bool = False) -> tuple[Path, Path]:
        """Returns the caffemodel and the solverstate."""
        training, files = self._training, self.files
        for parameter in training.net.parameters.owned:
            if not np.isfinite(parameter.values.read()).all():
                raise diverged(f"{parameter.owner.place}: its weights are not finite", training.iteration)
        origin = files.claim(self.experiment.origin(training.seed))
        best = training.best and training.best.iteration
        with self.spare_clock.writing():
            files.write(training.iteration, self._writer(carried, ranks, origin), best, spare)
        return files.paths(training.iteration)

    def newest(self, weights: Sequence[PathLike]) -> Path | None:
        return self.files.newest(lambda run: self.experiment.differences(run, weights), self._read_whole)

    def restore(self, path: PathLike) -> None:
        training, state, run = self._training, self._read_whole(path), solverstate.read_run(path)
        shapes = [array.shape for array in training.update.history]
        shapes += [parameter.value.shape for parameter in training.average.learned if run.unaveraged]
        if state.solver_type not in (None, training.rule.name):
            raise FileError(f"{path} is from a solver of the type {state.solver_type}, not {training.rule.name}")
        if len(state.history) != len(shapes) or not all(map(StoredArray.fits, state.history, shapes)):
            raise FileError(f"{path} is from another net or type of solver: its history does not match the weights")
        with located(str(path)):
            training.net.copy_from(state.weights)
        arrays, histories = [stored.values for stored in state.history], len(training.update.history)
        training.set_history(arrays[:histories])
        training.average.begin()  # the caffemodel holds the average, if there was one
        if state.weights_checksum is not None:  # else someone has named other weights
            training.average.set_weights(arrays[histories:])
        training.losses = deque(run.plateau.losses)
        plateau = (
            (run.plateau.least_loss, run.plateau.since) if run.HasField("plateau") else (math.inf, state.iteration)
        )
        training.schedule.plateau = Plateau(*plateau)
        training.replica.put_back(state.carried if state.ranks == training.replica.size else ())
        training.iteration, training.schedule.steps = state.iteration, state.schedule_steps
        training.net.parameters.backend.adopt(state.choices)
        if state.seed is not None:
            training.reseed(state.seed)
        for key, layer in training.sources():
            if key in state.places:
                layer.loader.seek(Place(*state.places[key]), layer.context.seed)
            elif key[0] == 0:
                layer.skip_to(state.iteration * training.param.iter_size * layer.loader.whole_batch)
        self.experiment.take_weights_of(run)
        # With other settings, this is a branch: a run of its own, which takes none of the trunk's files for its own.
        same = state.origin is not None and not self.experiment.differences(run)
        goes_on = same and run.HasField("best") and run.best.output == training.param.best_output
        training.best = Best(*(getattr(run.best, name) for name in Best._fields)) if goes_on else None
        branch = self.experiment.origin(state.origin or training.seed, state.iteration)
        self.files.resume(Path(path), state.iteration, run.origin if same else branch)

    def _read_whole(self, path: PathLike) -> SolverState:
        """Reads a solverstate, and makes sure that neither it nor its caffemodel is cut short or damaged."""
        state, net = solverstate.read_state(path), self._training.net
        with located(str(path)):
            solverstate.check_weights(state)
            if state.weights_checksum is None:  # a file that is cut between two layers or blobs can still be parsed
                layers = read_weights(state.weights)
                missing = [p.owner.layer.name for p in net.parameters.owned if p.owner.layer.name not in layers]
                if missing and layers.keys() <= net.params.keys():
                    raise FileError(f"{state.weights} is cut short, or of another net: it lacks {missing[0]!r}")
                if len(state.history) < len(self._training.update.history):
                    raise FileError("it is cut short, or from another net or type of solver: its history is too short")
        return state

    def _writer(self, carried: Sequence[Carried], ranks: int, origin: int) -> Write:
        training, files = self._training, self.files

        def write(weights: Path, path: Path) -> None:
            with training.average.applied() as unaveraged:
                (training.net.save_hdf5 if files.hdf5 else training.net.save)(weights, training.param.snapshot_diff)
            plateau = training.schedule.plateau._asdict() | {"losses": training.losses}
            state = SolverState(
                iteration=training.iteration,
                weights=files.paths(training.iteration)[0],
                history=[StoredArray(values, four_axes=False) for values in training.history() + unaveraged],
                schedule_steps=training.schedule.steps,
                solver_type=training.rule.name,
                seed=training.seed,
                places={key: layer.loader.place for key, layer in training.sources()},
                carried=carried,
                ranks=ranks,
                settings=randomness.derive(training.seed, self.experiment.digest),
                origin=origin,
                experiment=self.experiment.hashes,
                choices=training.net.parameters.backend.choices(),
                weights_checksum=solverstate.checksum_of(weights),
                methods={
                    "best": training.best and training.best._asdict(),
                    "plateau": plateau if training.param.lr_policy == "plateau" else None,
                    "unaveraged": len(unaveraged) or None,
                },
            )
            solverstate.write_state(path, state)

        return write

    def _asked_destination(self) -> tuple[str, int, bool]:
        p = self._training.param
        return p.snapshot_prefix, p.snapshot_format, p.snapshot_diff
