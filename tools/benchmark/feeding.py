"""A training step from an LMDB, with mean, crop and mirror, beside one on data that is there already."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmark.jobs import Job, Rows, measure_in_turn
from benchmark.projects import write_project
from benchmark.training import GPU_BATCHES, with_net


def run(nets: Sequence[str], job: Job) -> Rows:
    rows = [["Net", "Synthetic, ms", "From an LMDB, ms", "Ratio"]]
    for net in nets or GPU_BATCHES:
        job = with_net(job, net) | {"engine": "netrun"}
        with tempfile.TemporaryDirectory() as folder:
            fed = job | {"prototxt": str(write_project(job, Path(folder)).with_name("net.prototxt"))}
            synthetic, stored = (
                result["ms"] for result in measure_in_turn([(sys.executable, job), (sys.executable, fed)])
            )
        rows.append([net, f"{synthetic:.4g}", f"{stored:.4g}", f"{synthetic / stored:.2f}"])
    return rows
