"""The peak resident memory of `netrun train`, beside that of `caffe train` and of PyTorch's training step."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
from benchmark.inference import NETS
from benchmark.jobs import Job, Rows, environment, measure
from benchmark.projects import write_project
from benchmark.training import with_net

# A child starts with its parent's peak, so a small process stands between this one and the command.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"""


def run(nets: Sequence[str], job: Job) -> Rows:
    if not job["caffe"]:
        raise click.UsageError("--memory needs --caffe")
    rows = [["Net", "Batch", "netrun, MB", "Caffe, MB", "Ratio", "PyTorch, MB", "Ratio"]]
    for net in nets or NETS:
        job = with_net(job, net)
        with tempfile.TemporaryDirectory() as folder:
            train = ["train", "-solver", write_project(job, Path(folder), iterations=3)]
            netrun = [sys.executable, "-m", "netrun", *train, "--threads", str(job["threads"])]
            ours = min(_peak(netrun, job) for _ in range(2))  # the first run may compile
            caffe = _peak([f"{job['caffe']}/bin/caffe", *train], job)
        lean = job | {"engine": "PyTorch", "tuned_malloc": False, "seconds": 0}
        torch = min(measure(sys.executable, lean | {"setup": setup})["peak_mb"] for setup in ("eager", "channels-last"))
        cells = (cell for peer in (caffe, torch) for cell in (f"{peer:.0f}", f"{ours / peer:.2f}"))
        rows.append([net, str(job["shape"][0]), f"{ours:.0f}", *cells])
    return rows


def _peak(command: list[str | Path], job: Job) -> float:
    return float(subprocess.check_output([sys.executable, "-c", PEAK, *command], env=environment(job["threads"])))
