"""Works out the mean image of a database."""

import itertools
from pathlib import Path

import numpy as np

from netrun.data.database import DatabaseImages, open_database
from netrun.data.images import ImageBatcher
from netrun.errors import DataError, shape_text
from netrun.formats import outputs
from netrun.formats.files import PathLike
from netrun.formats.weights.blobs import Floats, mean_bytes
from netrun.workflows.presentation.progress import Progress, silent

AT_ONCE = 64  # records
DATABASE_FILES = "*.mdb", "*.ldb", "*.sst", "*.log", "CURRENT", "MANIFEST-*"


def compute_mean(source: PathLike, target: PathLike | None = None, progress: Progress = silent) -> Floats:
    """The mean image of an LMDB or LevelDB, as channels x height x width.

    It is also written to `target`: as a mean file or, if the name ends in .npy, as an array.
    """
    database = open_database(Path(source))
    if target:
        outputs.check([target], [source, *(file for name in DATABASE_FILES for file in Path(source).glob(name))])
    images, total, count = DatabaseImages(database), np.zeros(()), 0
    batcher, rest = ImageBatcher(images), database.items()
    while records := list(itertools.islice(rest, AT_ONCE)):
        for record, image in zip(records, batcher.load(records)[0], strict=True):
            if not total.ndim:
                total = np.zeros_like(image, np.float64)
            if image.shape != total.shape:
                raise DataError(
                    f"{images.name(record)} is {shape_text(image.shape)}, but those before it are "
                    f"{shape_text(total.shape)}; a mean image needs records of one shape"
                )
            total += image
        count += len(records)
        progress(count, database.known_size)
    mean = np.ascontiguousarray(total / count, np.float32)
    if target:
        outputs.write_output(target, mean_bytes(mean, npy=Path(target).suffix == ".npy"))
    return mean
