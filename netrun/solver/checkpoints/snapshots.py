"""A run's snapshot files: where they go, which are its own, which to resume from and which to prune."""

import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from netrun import randomness
from netrun.errors import FileError
from netrun.formats import outputs, schema
from netrun.formats.definitions.prototxt import SolverDefinition
from netrun.formats.files import accessing
from netrun.formats.outputs import Earlier
from netrun.formats.schema import Message
from netrun.formats.weights.solverstate import NewerFormatError, checksum_of, read_run
from netrun.logs import log

Write = Callable[[Path, Path], None]  # makes a caffemodel and a solverstate at these places


class AmbiguousResumeError(FileError):
    """There are snapshots, but none that is sure to be the one to go on from."""


class SnapshotFiles:
    """The snapshots under a prefix that have this run's origin are always the ones that led up to where it is."""

    def __init__(self, solver: SolverDefinition) -> None:
        self.keep: int | None = None  # how many of the run's newest snapshots to keep; None for all
        self._origin: int | None = None
        self.resumed = False
        self._start = -1  # the snapshots here up to this iteration may be its own
        self.follow(solver)

    def follow(self, solver: SolverDefinition) -> None:
        """Takes the solver's prefix and format. Without a prefix, or with a folder for one, its own name is used."""
        prefix = solver.message.snapshot_prefix
        if not prefix:
            self.prefix = solver.path.with_suffix("")
        elif prefix.endswith(("/", os.sep)) or os.path.isdir(prefix):  # noqa: PTH112 (Path's raises for a name that is too long)
            self.prefix = Path(prefix, solver.path.stem)
        else:
            self.prefix = Path(prefix)
        self.hdf5 = schema.enum_name(solver.message, "snapshot_format") == "HDF5"
        self._own: dict[Path, None] | None = None  # its solverstates, oldest first, once they are known
        self._spare: Path | None = None  # the one of them that the next replaces

    def resume(self, state: Path, iteration: int, origin: int) -> None:
        here = state.parent.resolve() == self.prefix.parent.resolve()
        self.resumed, self._start, self._origin, self._own = True, iteration if here else -1, origin, None
        self._spare = None

    def claim(self, fresh: int) -> int:
        """Returns what marks the run's solverstates: its origin or else `fresh`, unless another run's have that."""
        origin = fresh if self._origin is None else self._origin
        if self._own is None:
            found, marked = self._found("solverstate"), defaultdict(list)
            for path in sorted(found, key=found.__getitem__):
                with suppress(FileError):
                    marked[read_run(path).origin].append(path)
            if origin in marked and found[marked[origin][-1]] > self._start:
                while origin in marked:
                    origin = randomness.derive(origin)
            self._origin, self._own = origin, dict.fromkeys(marked[origin])
        return origin

    def paths(self, iteration: int) -> tuple[Path, Path]:
        """The caffemodel and the solverstate."""
        state = Path(f"{self.prefix}_iter_{iteration}.solverstate" + ".h5" * self.hdf5)
        return _weights_of(state), state

    def check_folder(self) -> None:
        """Raises an error if the folder could not be made or written in. This leaves nothing behind."""
        folder = self.prefix.parent
        with accessing(folder, "write snapshots in"):
            nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
                raise OSError(f"{nearest} is no folder that this user may write in")

    def rehearse(self, iteration: int, write: Write, count: int) -> None:
        """Writes this iteration's snapshot and drops it, to meet now what would stop it then. `count` are to come."""
        paths = self.paths(iteration)
        self._make_folder()
        with outputs.drafting(paths) as places:
            write(*places)
            size = sum(place.stat().st_size for place in places)
        room = shutil.disk_usage(self.prefix.parent).free // size
        if 0 < room < min(count, self.keep + 1 if self.keep else math.inf):
            log.warning("The disk has room for %d of this run's %d snapshots; --keep deletes old ones", room, count)

    def write(self, iteration: int, write: Write, best: int | None = None, spare: bool = False) -> None:
        """After `claim`. Nothing else changes until both files are whole. The iteration `best` is never pruned.

        A `spare` snapshot lasts only until the next, and does not count towards `keep`.
        """
        paths = weights, state = self.paths(iteration)
        self._make_folder()
        try:
            with outputs.drafting(paths) as places:
                write(*places)
                own = self._make_way(places[0], weights, state)
                outputs.publish(places, paths, Earlier.REPLACE if state in own else Earlier.KEEP)
        except FileError as error:
            raise FileError(f"{error}; the earlier snapshots are intact, and --resume goes on from them") from None
        own.pop(state, None)
        own[state] = None
        if self._spare != state:
            self.drop_spare()
        self._spare = state if spare else None
        for old in list(own)[: -self.keep] if self.keep and not spare else ():
            if best is None or old != self.paths(best)[1]:
                del own[old]
                self._prune(old)

    def drop_spare(self) -> None:
        if self._spare and self._own:
            self._own.pop(self._spare, None)
            self._prune(self._spare)
        self._spare = None

    def newest(self, differences: Callable[[Message], list[str]], verify: Callable[[Path], object]) -> Path | None:
        """Returns the furthest whole snapshot of this experiment's latest run, or None if there is none of any.

        Times alone would not do, as copying a folder shuffles them; nor would iterations, as an earlier run may have
        gone further. `differences` tells how a Run's settings differ, and `verify` raises an error at a damaged pair.
        """
        with accessing(self.prefix.parent):
            found = self._found("solverstate")
            times = {path: (path.stat().st_mtime_ns, iteration) for path, iteration in found.items()}
        runs: dict[int | None, list[Path]] = defaultdict(list)  # by origin, the last written first
        other = None
        for path in sorted(found, key=times.__getitem__, reverse=True):
            with _passing_over(path):
                run = read_run(path)
                if not run.HasField("origin"):  # Caffe's own does not say what it is of
                    if not other:
                        runs[None].append(path)
                elif not (differing := differences(run)):
                    runs[run.origin].append(path)
                elif not other:
                    other = f"{path} is from another experiment, which differs in its {', '.join(differing)}", path
        for origin, paths in runs.items():
            for path in sorted(paths, key=found.__getitem__, reverse=True):
                if origin is None and found[path] > found[paths[0]]:
                    raise _ambiguous(f"{path} is further on than {paths[0]}, but was written before it", path)
                with _passing_over(path):
                    verify(path)
                    return path
        if other:
            raise _ambiguous(*other)
        return None

    def _make_folder(self) -> None:
        with accessing(self.prefix.parent, "write snapshots in"):
            self.prefix.parent.mkdir(parents=True, exist_ok=True)

    def _found(self, kinds: str) -> dict[Path, int]:
        """The files under the prefix, with their iterations."""
        name, folder = re.compile(re.escape(self.prefix.name) + rf"_iter_(\d+)\.({kinds})(\.h5)?"), self.prefix.parent
        with accessing(folder):
            entries = folder.iterdir() if folder.is_dir() else ()
            return {path: int(match[1]) for path in entries if (match := name.fullmatch(path.name))}

    def _make_way(self, draft: Path, weights: Path, state: Path) -> dict[Path, None]:
        """Moves other runs' snapshots aside if one has these names. Returns this run's own."""
        own = self._own
        assert own is not None
        if state in own and not self._is_as_written(state):
            del own[state]
        # Weights with the same bytes are what a process left that was killed between the two files.
        if state not in own and (os.path.lexists(state) or weights.is_dir() or outputs.would_displace(draft, weights)):
            found = self._found("caffemodel|solverstate")
            later = {path for path in found if found[path] > self._start or path in (weights, state)}
            others = later - {*own, *map(_weights_of, own)}
            folder = outputs.set_aside_together(sorted(others), self.prefix)
            log.warning("Moved another run's %d snapshot files to %s", len(others), folder)
        return own

    def _is_as_written(self, state: Path) -> bool:
        """Whether the pair is still this run's. Another run may have taken its names, or a script saved over it."""
        with suppress(FileError):
            run, weights = read_run(state), _weights_of(state)
            unchanged = not (run.HasField("weights_checksum") and weights.exists())
            return run.origin == self._origin and (unchanged or checksum_of(weights) == run.weights_checksum)
        return False

    def _prune(self, state: Path) -> None:
        if self._is_as_written(state):
            try:
                outputs.discard([_weights_of(state), state])  # the solverstate goes last, as it tells whose they are
            except FileError as error:
                log.warning("%s", error)


def _weights_of(state: Path) -> Path:
    return state.with_name("caffemodel".join(state.name.rsplit("solverstate", 1)))


def _ambiguous(reason: str, path: Path) -> AmbiguousResumeError:
    return AmbiguousResumeError(
        f"cannot resume: {reason}. To go on from it, give --snapshot {path}; "
        "to start afresh, leave out --resume or choose another snapshot_prefix"
    )


@contextmanager
def _passing_over(path: Path) -> Iterator[None]:
    try:
        yield
    except NewerFormatError:
        raise
    except FileError as error:
        log.warning("Passing over %s: %s", path, error)
