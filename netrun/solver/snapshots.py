"""A run's snapshot files: where they go, which are its own, which to resume from and which to prune."""

import filecmp
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from netrun.errors import FileError
from netrun.formats import schema
from netrun.formats.caffemodel import read_weights
from netrun.formats.files import accessing, place_for_previous
from netrun.formats.prototxt import SolverDefinition
from netrun.formats.solverstate import SolverState, read_state
from netrun.logs import log


class SnapshotFiles:
    def __init__(self, solver: SolverDefinition) -> None:
        # Without a prefix, or with a folder for one, the solver's own name is used.
        prefix = solver.message.snapshot_prefix
        if not prefix:
            self.prefix = solver.path.with_suffix("")
        elif prefix.endswith("/") or Path(prefix).is_dir():
            self.prefix = Path(prefix, solver.path.stem)
        else:
            self.prefix = Path(prefix)
        self.hdf5 = schema.enum_name(solver.message, "snapshot_format") == "HDF5"
        self.keep: int | None = None  # how many of the run's newest snapshots to keep; None for all
        self.origin: int | None = None  # what marks the run's solverstates
        self._resumed_at: int | None = None
        self._written: list[Path] = []  # solverstates, oldest first
        self._inherited: list[Path] | None = None  # those that led up to the one resumed from, once they are known

    @property
    def resumed(self) -> bool:
        return self._resumed_at is not None

    def resume(self, state: SolverState) -> None:
        self._resumed_at, self.origin, self._written, self._inherited = state.iteration, state.origin, [], None

    def paths(self, iteration: int) -> tuple[Path, Path]:
        """The caffemodel and the solverstate."""
        state = Path(f"{self.prefix}_iter_{iteration}.solverstate" + ".h5" * self.hdf5)
        return _weights_of(state), state

    def prepare(self) -> None:
        """Make the folder, and find out now whether it can be written to."""
        folder = self.prefix.parent
        with accessing(folder, "write snapshots in"):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()

    def newest(self) -> Path | None:
        """The furthest whole snapshot with the settings of the one that was written last.

        Times alone would not do, as copying a folder shuffles them; nor would iterations, as an earlier run or an
        abandoned branch of this one may have gone further.
        """
        with accessing(self.prefix.parent):
            found = self._found("solverstate")
            by_time = sorted(found, key=lambda path: (path.stat().st_mtime_ns, found[path]), reverse=True)
        for index, last in enumerate(by_time):
            if state := _whole(last):
                further = (path for path in by_time[index + 1 :] if found[path] > found[last])
                for path in sorted(further, key=found.__getitem__, reverse=True):
                    if (other := _whole(path)) and (other.settings, other.origin) == (state.settings, state.origin):
                        return path
                return last
        return None

    def clear_leftovers(self) -> None:
        """Remove what killed processes were writing. Only a run that takes over can be sure that they are dead."""
        for folder in self._entries():
            if re.fullmatch(rf"\.{re.escape(self.prefix.name)}\.\d+\.partial", folder.name):
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def writing(self, iteration: int) -> Iterator[Path]:
        """A folder to write the pair of files in. Nothing else changes until both are whole; then they move."""
        self.prepare()
        weights, state = self.paths(iteration)
        folder = state.with_name(f".{self.prefix.name}.{os.getpid()}.partial")
        try:
            with accessing(state, "write"):
                folder.mkdir(exist_ok=True)
                yield folder
                if self._is_anothers(state):
                    self._move_others()
                # A solverstate must never stand beside weights that it was not written with.
                if state.exists() and not filecmp.cmp(state, folder / state.name, shallow=False):
                    state.unlink()
                for path in weights, state:
                    (folder / path.name).replace(path)
        except FileError as error:
            cause = str(error).replace(f"{folder.name}/", "")
            raise FileError(f"{cause}; the earlier snapshots are intact, and --resume goes on from them") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self._written = [*(path for path in self._written if path != state), state]
        if self.keep:
            self._prune(self.keep)

    def _found(self, kinds: str) -> dict[Path, int]:
        """The files under the prefix, with their iterations."""
        name = re.compile(re.escape(self.prefix.name) + rf"_iter_(\d+)\.({kinds})(\.h5)?")
        return {path: int(match[1]) for path in self._entries() if (match := name.fullmatch(path.name))}

    def _entries(self) -> list[Path]:
        with accessing(self.prefix.parent):
            return list(self.prefix.parent.iterdir()) if self.prefix.parent.is_dir() else []

    def _is_anothers(self, state: Path) -> bool:
        if state in self._written:
            return False
        if self.resumed:
            return _origin_of(state) not in (None, self.origin)
        return state.exists() or _weights_of(state).exists()

    def _move_others(self) -> None:
        own = {state for state in self._found("solverstate") if self.resumed and _origin_of(state) == self.origin}
        own.update(self._written)
        others = self._found("caffemodel|solverstate").keys() - own - set(map(_weights_of, own))
        folder = place_for_previous(self.prefix)
        with accessing(folder, "move earlier snapshots to"):
            folder.mkdir()
            for path in sorted(others):
                path.rename(folder / path.name)
        log.warning("Moved another run's %d snapshot files to %s", len(others), folder)

    def _prune(self, keep: int) -> None:
        with accessing(self.prefix.parent, "prune the snapshots in"):
            if self._inherited is None:
                found, stop = self._found("solverstate"), -1 if self._resumed_at is None else self._resumed_at
                earlier = (path for path in found if found[path] <= stop and _origin_of(path) == self.origin)
                self._inherited = sorted(earlier, key=found.__getitem__)
            own = [*(path for path in self._inherited if path not in self._written), *self._written]
            # The new names reach the disk before the old ones leave it.
            descriptor = os.open(self.prefix.parent, os.O_RDONLY)
            with suppress(OSError):  # not every file system syncs folders
                os.fsync(descriptor)
            os.close(descriptor)
            for state in own[:-keep]:
                # Another run may have taken the name since. The solverstate goes last, as it tells whose they are.
                for path in (_weights_of(state), state) if _origin_of(state) == self.origin else ():
                    path.unlink(missing_ok=True)
            self._inherited, self._written = [], own[-keep:]


def _weights_of(state: Path) -> Path:
    return state.with_name("caffemodel".join(state.name.rsplit("solverstate", 1)))


def _origin_of(state: Path) -> int | None:
    try:
        return read_state(state).origin
    except FileError:
        return None


def _whole(path: Path) -> SolverState | None:
    try:
        state = read_state(path)
        read_weights(state.weights)
    except FileError as error:
        log.warning("Passing over %s: %s", path, error)
        return None
    return state
