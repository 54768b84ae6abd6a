"""MobileNet-SSD's training step from JPEG files, with its augmentation and its loss, beside PyTorch's."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from benchmark.jobs import Job, Rows, measure
from PIL import Image

from netrun.formats.datasets.examples import Dataset, Example
from netrun.workflows.datasets.dataset import write_dataset

BATCH, CLASSES, IMAGES = 8, 21, 64


def write_images(folder: Path) -> None:
    """Images of Pascal VOC's size, with about as much detail and as many boxes, as files and as an LMDB."""
    random, examples = np.random.default_rng(0), []
    for index in range(IMAGES):
        path, count = folder / f"{index}.jpg", random.integers(1, 6)
        Image.fromarray(random.integers(0, 256, (94, 125, 3), np.uint8)).resize((500, 375)).save(path, quality=90)
        corners = random.uniform(0, 0.4, (count, 4)) + np.array([0, 0, 0.5, 0.5])
        boxes = np.column_stack([random.integers(1, CLASSES, count), corners, np.zeros(count)]).astype(np.float32)
        np.save(path.with_suffix(".npy"), boxes)
        examples.append(Example(str(path), boxes=boxes))
    write_dataset(Dataset("boxes", [*map(str, range(CLASSES))], {"train": examples}), examples, folder / "lmdb")


def run(nets: Sequence[str], job: Job) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder))
        job = job | {"net": "MobileNet-SSD", "folder": folder, "batch": BATCH, "classes": CLASSES}
        setups = ["eager", "channels-last", *["compile, channels-last"] * job["compiled"]]
        jobs = [{"engine": "netrun"}, *({"engine": "PyTorch", "setup": setup} for setup in setups)]
        ours, *theirs = (measure(sys.executable, job | each, "detection_worker.py") for each in jobs)
    assert all(result["parameters"] == ours["parameters"] for result in theirs)
    best, setup = min(zip((result["ms"] for result in theirs), setups, strict=True))
    return [
        ["Net", "Batch", "netrun, ms", "Waiting for data", "PyTorch, ms", "Ratio"],
        [
            job["net"],
            str(BATCH),
            f"{ours['ms']:.4g}",
            f"{ours['waiting']:.1%}",
            f"{best:.4g} ({setup})",
            f"{best / ours['ms']:.2f}",
        ],
    ]
