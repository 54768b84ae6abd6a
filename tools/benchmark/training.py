"""One training step, beside PyTorch and Caffe."""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from benchmark.jobs import ROOT, Job, Rows, measure, prototxt_of
from benchmark.published import with_published_net

from netrun.formats.definitions.prototxt import read_net

GPU_BATCHES = json.loads((ROOT / "tools/benchmark/gpu_batches.json").read_text())


def with_net(job: Job, net: str) -> Job:
    if net not in GPU_BATCHES:
        raise click.UsageError(f"this benchmark takes only {', '.join(GPU_BATCHES)}")
    batch, *sides = read_net(prototxt_of(net)).message.layer[0].input_param.shape[0].dim
    shape = [batch if job["gpu"] is None else GPU_BATCHES[net], *sides]
    return job | {"net": net, "prototxt": str(prototxt_of(net)), "shape": shape}


def _jobs(nets: Sequence[str], job: Job) -> Iterator[Job]:
    for net in nets:
        with tempfile.TemporaryDirectory() as folder:
            yield with_published_net(job, Path(net), Path(folder)) if net.endswith(".prototxt") else with_net(job, net)


def run(nets: Sequence[str], given: Job) -> Rows:
    on_gpu, torch, caffe = given["gpu"] is not None, given["torch"], given["caffe"]
    if torch and not importlib.util.find_spec("torch"):
        raise click.ClickException("PyTorch is missing; install it with `tools/run pip install torch==2.13.0`")
    eager = ["eager", "channels-last"] * torch
    compiling = ["compile, channels-last", "compile, channels-last, graphs" if on_gpu else "compile"] * (
        torch and given["compiled"]
    )
    # Each peer is the best of its set-ups.
    peers = {"PyTorch eager": eager, "torch.compile": compiling} if on_gpu else {"PyTorch": eager + compiling}
    peers = {name: setups for name, setups in (peers | {"Caffe": ["1.0"] * bool(caffe)}).items() if setups}
    rows = [["Net", "Batch", "netrun, ms"]]
    rows[0] += (heading for peer in peers for heading in (f"{peer}, ms", "Ratio"))
    for job in _jobs(nets or list(GPU_BATCHES), given):
        results = {"netrun": measure(sys.executable, job | {"engine": "netrun"})}
        rows.append([job["net"], str(job["shape"][0]), f"{results['netrun']['ms']:.4g}"])
        for peer, setups in peers.items():
            engine, python = ("Caffe", f"{caffe}/bin/python") if peer == "Caffe" else ("PyTorch", sys.executable)
            results |= {setup: measure(python, job | {"engine": engine, "setup": setup}) for setup in setups}
            best, setup = min((results[setup]["ms"], setup) for setup in setups)
            rows[-1] += [f"{best:.4g}" + f" ({setup})" * (len(setups) > 1), f"{best / results['netrun']['ms']:.2f}"]
        if len({result["parameters"] for result in results.values()}) > 1:
            raise click.ClickException(f"the engines' {job['net']} models differ in size: {results}")
    return rows
