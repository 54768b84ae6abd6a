"""The databases that the programs in Caffe's examples make."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.data.database import write_database
from netrun.formats.datasets import cifar, datum, mnist
from netrun.logs import log


def convert_mnist(images: Path, labels: Path, target: Path) -> None:
    pixels, classes = mnist.read_files(images, labels)
    _write(target, pixels[:, None], classes)


def convert_mnist_pairs(images: Path, labels: Path, target: Path) -> None:
    """As many random pairs as there are images, each as two channels. The label is 1 if they show one digit."""
    pixels, classes = mnist.read_files(images, labels)
    pairs = np.random.default_rng(0).integers(len(classes), size=(len(classes), 2))
    _write(target, pixels[pairs], np.equal(*classes[pairs].T))


def convert_cifar(source: Path, folder: Path, suffix: str) -> None:
    """Write cifar10_train_SUFFIX and cifar10_test_SUFFIX into the folder."""
    splits = {split: cifar.read_split(source, split) for split in ("train", "test")}
    for split, (pixels, classes) in splits.items():
        _write(folder / f"cifar10_{split}_{suffix}", pixels, classes)


def _write(target: Path, pixels: NDArray[np.uint8], labels: NDArray[Any]) -> None:
    write_database(target, map(datum.encode, pixels, map(int, labels)), pixels.nbytes)
    log.info("Wrote %d records to %s", len(labels), target)
