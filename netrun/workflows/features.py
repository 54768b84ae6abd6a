"""Stores the values that a trained net's blobs take on its test data, or on image files."""

import os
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
from netrun.net import Net
from netrun.net.definition.input_shapes import InputShapes
from netrun.workflows.evaluate import trained_net
from netrun.workflows.image_files import Overrides, image_files, require_no_preprocessing
from netrun.workflows.input_files import named_files
from netrun.workflows.predict.image_model import ImageModel
from netrun.workflows.presentation.progress import Progress, silent

Rows = list[NDArray[np.float32]]  # some for each blob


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
    images: Sequence[PathLike] = (),
    overrides: Overrides | None = None,
    input_shapes: InputShapes | None = None,
) -> dict[str, int]:
    """Store the blobs of `iterations` batches of the TEST phase, or else of exactly one pass through its data.

    Each blob has its own target, or all go into one HDF5 file. A target that does not end in .npy, .h5 or .hdf5 is a
    new LMDB of float records. Returns the number of rows of each blob.

    With `images`, which are files and folders, each image gives a row, and a deploy net will do. The rows' files are
    listed beside the first target, in NAME.txt.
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
    require(not (images and iterations), "--iterations is for a net's own data, not for image files")
    require_no_preprocessing(images, overrides, input_shapes)
    with ExitStack() as stack:
        appends = [stack.enter_context(writer(path)) for path, writer in writers.items()]
        definition = read_net(model)
        inputs = [model, *weights, *images, *named_files(definition)]
        outputs.check(writers, inputs)
        if images:
            trained = ImageModel(model, weights, overrides, input_shapes, level, stages, allow_unfilled)
            listing = stack.enter_context(outputs.writing(f"{targets[0]}.txt", inputs))
            batches = _of_files(trained, image_files(images), blobs, listing, progress)
        else:
            net = trained_net(definition, weights, level, stages, allow_unfilled, keep=blobs)
            batches = _of_own_data(net, blobs, iterations, progress)
        counts = dict.fromkeys(blobs, 0)
        for batch in batches:
            for slot, (name, rows) in enumerate(zip(blobs, batch, strict=True)):
                appends[0 if together else slot](name, rows)
                counts[name] += len(rows)
    return counts


def _of_own_data(net: Net, blobs: Sequence[str], iterations: int | None, progress: Progress) -> Iterator[Rows]:
    batches = iterations or stop_after_one_pass(net.wiring.of_type(Source))
    for number in range(batches):
        net.run_batch()
        yield [np.atleast_1d(net.blobs[name].values.read()) for name in blobs]
        progress(number + 1, batches)


def _of_files(
    trained: ImageModel, paths: Sequence[str], blobs: Sequence[str], listing: Path, progress: Progress
) -> Iterator[Rows]:
    with listing.open("wb") as file:
        for number, values, _ in trained.usable(paths, blobs, progress):
            file.write(os.fsencode(paths[number]) + b"\n")
            yield [array[None] for array in values]
