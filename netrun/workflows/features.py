"""Stores the values that a trained net's blobs take on its test data."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netrun.data.database import new_database
from netrun.errors import require
from netrun.formats import outputs
from netrun.formats.arrays import Append, hdf5_writer, npy_writer
from netrun.formats.datasets import datum
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.files import PathLike
from netrun.layer_types.data.source import Source, stop_after_one_pass
from netrun.workflows.evaluate import trained_net
from netrun.workflows.input_files import named_files
from netrun.workflows.presentation.progress import Progress, silent


@contextmanager
def _lmdb_writer(path: Path) -> Iterator[Append]:
    with new_database(path) as writer:

        def append(name: str, rows: NDArray[np.float32]) -> None:
            _, channels, height = (*rows.shape, 1, 1)[:3]
            for row in rows:
                writer.put(b"%010d" % writer.count, datum.encode(row.reshape(channels, height, -1)))

        yield append


_WRITERS = {".npy": npy_writer, ".h5": hdf5_writer, ".hdf5": hdf5_writer}


def extract_features(
    model: PathLike,
    weights: Sequence[PathLike],
    blobs: Sequence[str],
    targets: Sequence[PathLike],
    iterations: int | None = None,
    level: int = 0,
    stages: Sequence[str] = (),
    allow_unfilled: bool = False,
    always_lmdb: bool = False,
    progress: Progress = silent,
) -> dict[str, int]:
    """Store the blobs of `iterations` batches of the TEST phase, or else of exactly one pass through its data.

    Each blob has its own target, or all go into one HDF5 file. A target that does not end in .npy, .h5 or .hdf5 is a
    new LMDB of float records. Returns the number of rows of each blob.
    """
    writers = {
        path: _lmdb_writer if always_lmdb else _WRITERS.get(path.suffix, _lmdb_writer) for path in map(Path, targets)
    }
    require(len(set(blobs)) == len(blobs), "a blob is named twice")
    together = list(writers.values()) == [hdf5_writer]
    require(
        together or len(blobs) == len({path.resolve() for path in writers}) == len(targets),
        f"give a different output for each of the {len(blobs)} blobs, or one HDF5 file for them all",
    )
    with ExitStack() as stack:
        appends = [stack.enter_context(writer(path)) for path, writer in writers.items()]
        definition = read_net(model)
        net = trained_net(definition, weights, level, stages, allow_unfilled, keep=blobs)
        outputs.check(writers, itertools.chain([model], weights, named_files(definition)))
        sources = net.wiring.of_type(Source)
        batches = iterations or stop_after_one_pass(sources)
        counts = dict.fromkeys(blobs, 0)
        for number in range(batches):
            net.run_batch()
            for slot, name in enumerate(blobs):
                rows = np.atleast_1d(net.blobs[name].values.read())
                appends[0 if together else slot](name, rows)
                counts[name] += len(rows)
            progress(number + 1, batches)
    return counts
