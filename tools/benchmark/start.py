"""How long the command takes to answer, and to finish LeNet's first iteration."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmark.jobs import Job, Rows
from benchmark.projects import write_project
from benchmark.training import with_net


def run(nets: Sequence[str], job: Job) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        train = ["train", str(write_project(with_net(job, "lenet"), Path(folder), iterations=1))]
        cases = {
            "`netrun --help`": (["--help"], "Usage", 5),
            "To the first iteration, compiling": (train, "Iteration 0", 1),
            "To the first iteration": (train, "Iteration 0", 5),
        }
        rows = [["Case", "Seconds"]]
        for case, (arguments, sign, repeats) in cases.items():
            rows.append([case, f"{statistics.median(_until(arguments, sign, folder) for _ in range(repeats)):.2f}"])
    return rows


def _until(arguments: list[str], sign: str, cache: str) -> float:
    command, start = [sys.executable, "-m", "netrun", *arguments], time.perf_counter()
    settings = os.environ | {"XDG_CACHE_HOME": cache}
    with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        seconds = next(time.perf_counter() - start for line in child.stdout if sign in line)
        child.stdout.read()
    return seconds
