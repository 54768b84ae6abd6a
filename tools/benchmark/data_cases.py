"""A net around each data layer, and the files that it reads."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from netrun.data.database import write_database
from netrun.formats.datasets import datum

SIZES = {"small": (64, 32, 28), "large": (32, 256, 227)}  # batch, stored side, crop


def data_cases(label: str, folder: Path, convert_imageset: Path) -> Iterator[tuple[str, str]]:
    """(name, prototxt)"""
    (batch, side, crop), random = SIZES[label], np.random.default_rng(0)
    folder.mkdir()
    images = [folder / f"{number}.jpg" for number in range(8 * batch)]
    for path in images:
        Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).resize((side, side)).save(path, quality=95)
    (folder / "images").write_text("".join(f"{path} 1\n" for path in images))
    boxes = f"2\n1 0.9 1 2 {side - 9} {side - 3}\n1 0.1 9 5 {side - 2} {side - 7}\n"
    (folder / "windows").write_text(
        "".join(f"# {i}\n{path}\n3\n{side}\n{side}\n{boxes}" for i, path in enumerate(images))
    )
    for name, flag in {"raw": "-backend=lmdb", "encoded": "-encoded", "leveldb": "-backend=leveldb"}.items():
        subprocess.run([convert_imageset, flag, "", folder / "images", folder / name], check=True, capture_output=True)
    floats = random.random((len(images), 3, crop, crop), np.float32)
    write_database(folder / "float", (datum.encode(image, 1) for image in floats))
    with h5py.File(folder / "rows.h5", "w") as file:
        file.update(data=floats, label=np.zeros(len(floats), np.float32))
    (folder / "rows").write_text(f"{folder / 'rows.h5'}\n")

    cropped = f"transform_param {{ crop_size: {crop} mirror: true mean_value: 100 }}"
    sources = {
        "Data, LMDB": ("Data", "data", "raw", "backend: LMDB", cropped),
        "Data, JPEG": ("Data", "data", "encoded", "backend: LMDB", cropped),
        "Data, float": ("Data", "data", "float", "backend: LMDB", ""),
        "Data, LevelDB": ("Data", "data", "leveldb", "", cropped),
        "ImageData": ("ImageData", "image_data", "images", "", cropped),
        "WindowData": ("WindowData", "window_data", "windows", "context_pad: 2", cropped),
        "HDF5Data": ("HDF5Data", "hdf5_data", "rows", "shuffle: true", ""),
    }
    head = 'layer { name: "layer" top: "data" top: "label" type:'
    for name, (kind, field, source, options, transform) in sources.items():
        settings = f'source: "{folder / source}" batch_size: {batch} {options}'
        yield name, f'{head} "{kind}" {transform} {field}_param {{ {settings} }} }}'
    shapes = f"shape {{ dim: {[batch, 3, crop, crop]} }} shape {{ dim: {batch} }}"
    yield "DummyData", f'{head} "DummyData" dummy_data_param {{ {shapes} data_filler {{ type: "gaussian" }} }} }}'
