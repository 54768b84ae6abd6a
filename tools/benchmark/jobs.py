"""What the benchmarks share: running a job in a process of its own, and printing a table."""

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

ROOT = Path(__file__).resolve().parents[2]
TORCH_MALLOC = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
ROUNDS = 3

Job = dict[str, Any]
Rows = list[list[str]]  # the headings first


def prototxt_of(net: str) -> Path:
    """A benchmark net by its name, or any other by its path."""
    return Path(net) if net.endswith(".prototxt") else ROOT / f"prototxts/benchmark/{net}.prototxt"


def environment(threads: int) -> dict[str, str]:
    # These two make some builds of OpenBLAS use slower kernels.
    kept = {name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    return kept | dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))


def measure(python: str | Path, job: Job, worker: str = "worker.py") -> dict[str, Any]:
    settings = environment(job["threads"]) | {"GLOG_minloglevel": "2"}
    # PyTorch allocates in every step, and is up to 1.5x faster when malloc keeps its memory, in huge pages.
    if job["engine"] == "PyTorch" and job.get("tuned_malloc", True):
        settings["GLIBC_TUNABLES"] = TORCH_MALLOC
    command = [python, ROOT / "tools/benchmark" / worker, json.dumps(job)]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    name = job["engine"] + f" ({job.get('setup')})" * ("setup" in job)
    if done.returncode:
        raise click.ClickException(f"{name} failed on {job['net']}:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    click.echo(f"  {job['net']}: {name} {result['ms']:.4g} ms", err=True)
    return result


def measure_in_turn(jobs: Sequence[tuple[str, Job]], worker: str = "worker.py") -> list[dict[str, Any]]:
    """Each (python, job)'s fastest of a few rounds, so that a busy spell of the machine decides no ratio."""
    rounds = [[measure(python, job, worker) for python, job in jobs] for _ in range(ROUNDS)]
    return [min(results, key=lambda result: result["ms"]) for results in zip(*rounds, strict=True)]


def with_means(rows: Rows) -> Rows:
    """Adds a row with the geometric mean of each column of ratios."""
    means = [
        f"{statistics.geometric_mean(map(float, cells)):.2f}" if heading.startswith("Ratio") else ""
        for heading, *cells in zip(*rows, strict=True)
    ]
    return [*rows, ["Geometric mean", *means[1:]]] if any(means) and len(rows) > 2 else rows


def print_table(rows: Sequence[Sequence[str]]) -> None:
    for row in rows[0], ["---"] * len(rows[0]), *rows[1:]:
        click.echo(f"| {' | '.join(row)} |")
