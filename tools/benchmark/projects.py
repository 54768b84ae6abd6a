"""A benchmark net as a project on disk: fed from an LMDB, with mean, crop and mirror."""

from pathlib import Path

import numpy as np
from benchmark.jobs import Job
from google.protobuf import text_format

from netrun.data.database import write_database
from netrun.formats import schema
from netrun.formats.datasets import datum
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.weights.blobs import mean_bytes

STORED_SIDES = {28: 32, 32: 40}  # by the side of the crop; any other is cut from 256


def write_project(job: Job, folder: Path, iterations: int = 0) -> Path:
    """Returns the solver's file; the net is net.prototxt beside it."""
    batch, channels, side, _ = job["shape"]
    shape, random = (channels, *[STORED_SIDES.get(side, 256)] * 2), np.random.default_rng(0)
    records = [datum.encode(random.integers(256, size=shape, dtype=np.uint8), i % 10) for i in range(4 * batch + 1)]
    write_database(folder / "lmdb", records, sum(map(len, records)))
    (folder / "mean").write_bytes(mean_bytes(np.full(shape, 127.5, np.float32)))
    net = read_net(job["prototxt"]).message
    layer = schema.LayerParameter(
        name="data",
        type="Data",
        top=["data", "label"],
        data_param={"source": str(folder / "lmdb"), "backend": "LMDB", "batch_size": batch},
        transform_param={"mean_file": str(folder / "mean"), "crop_size": side, "mirror": True, "scale": 1 / 128},
    )
    net.layer[0].CopyFrom(layer)
    solver = schema.SolverParameter(
        net=str(folder / "net.prototxt"),
        base_lr=1e-4,
        lr_policy="fixed",
        momentum=0.9,
        max_iter=iterations,
        display=1,
        snapshot_after_train=False,
        solver_mode="CPU",
    )
    for name, message in ("net", net), ("solver", solver):
        (folder / f"{name}.prototxt").write_text(text_format.MessageToString(message))
    return folder / "solver.prototxt"
