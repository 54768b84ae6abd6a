"""Writes a small but real Caffe project, for `netrun demo`."""

import itertools
import string
from importlib import resources
from pathlib import Path

from netrun.data.database import write_database
from netrun.formats.datasets import datum, mnist
from netrun.formats.files import accessing
from netrun.formats.outputs import write_output

SOLVER, NET, PREFIX = "solver.prototxt", "net.prototxt", "snapshots/demo"
ITERATIONS, TEST_BATCH = 3000, 100
_FILES = resources.files(__package__) / "demo_files"


def write_project(folder: Path, data: Path | None = None) -> Path:
    """Write two LMDBs, a net and a solver, from MNIST-format files or else from the Fashion-MNIST sample.

    Returns the folder used: if `folder` already holds anything, a new one inside it.
    """
    with resources.as_file(_FILES) as sample:
        splits = {"train": mnist.read_split(data or sample, "train"), "test": mnist.read_split(data or sample, "t10k")}
    with accessing(folder, "write in"):
        if folder.exists() and any(folder.iterdir()):
            folder = next(inner for n in itertools.count(2) if not (inner := folder / f"demo-{n}").exists())
        folder.mkdir(parents=True, exist_ok=True)
    for split, (images, labels) in splits.items():
        write_database(folder / f"{split}_lmdb", map(datum.encode, images[:, None], labels.tolist()), images.nbytes)
    settings = {
        "classes": 1 + max(int(labels.max()) for _, labels in splits.values()),
        "test_batch": TEST_BATCH,
        "test_iter": -(-len(splits["test"][1]) // TEST_BATCH),
        "iterations": ITERATIONS,
        "prefix": PREFIX,
    }
    for name in NET, SOLVER:
        write_output(folder / name, string.Template((_FILES / name).read_text("utf-8")).substitute(settings).encode())
    return folder
