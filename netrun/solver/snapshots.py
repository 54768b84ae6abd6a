"""Where a run's snapshots go, and keeping another run's out of their way."""

import re
import tempfile
from pathlib import Path

from netrun.formats import schema
from netrun.formats.files import accessing, place_for_previous
from netrun.formats.prototxt import SolverDefinition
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
        self.resumed = False
        self._own: set[Path] = set()

    def prepare(self) -> None:
        """Make the folder, and find out now whether it can be written to."""
        folder = self.prefix.parent
        with accessing(folder, "write snapshots in"):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()

    def claim(self, iteration: int) -> tuple[Path, Path]:
        """The caffemodel and solverstate for this iteration, free to be written."""
        self.prepare()
        weights, state = (
            Path(f"{self.prefix}_iter_{iteration}.{kind}" + ".h5" * self.hdf5) for kind in ("caffemodel", "solverstate")
        )
        if not self.resumed and any(path.exists() and path not in self._own for path in (weights, state)):
            self._move_others()
        self._own |= {weights, state}
        return weights, state

    def _move_others(self) -> None:
        name = re.compile(re.escape(self.prefix.name) + r"_iter_\d+\.(caffemodel|solverstate)(\.h5)?")
        others = [path for path in self.prefix.parent.iterdir() if name.fullmatch(path.name) and path not in self._own]
        folder = place_for_previous(self.prefix)
        with accessing(folder, "move earlier snapshots to"):
            folder.mkdir()
            for path in others:
                path.rename(folder / path.name)
        log.warning("Moved another run's %d snapshot files to %s", len(others), folder)
