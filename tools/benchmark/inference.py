"""One forward pass, beside OpenCV's DNN module, ONNX Runtime and OpenVINO."""

import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
from benchmark.jobs import Job, Rows, measure_in_turn, prototxt_of
from benchmark.published import computing_part, title
from google.protobuf import text_format

from netrun.workflows.convert import Options, convert

NETS = "alexnet", "googlenet", "resnet50", "vgg16"
PEERS = {"float32": ("OpenCV", "ONNX Runtime", "OpenVINO"), "bfloat16": ("OpenVINO",)}
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


def run(nets: Sequence[str], job: Job) -> Rows:
    if not job["peers"]:
        raise click.UsageError("--inference needs --peers")
    rows = [
        ["Net", "Batch", *(f"{engine}, ms" for engine in ("netrun", *PEERS[job["precision"]])), "Ratio to the fastest"]
    ]
    for prototxt in map(prototxt_of, nets or NETS):
        for batch in job["batches"]:
            with tempfile.TemporaryDirectory() as folder:
                ours, *theirs = _times(with_models(job, prototxt, batch, Path(folder)))
            cells = (f"{ms:.4g}" if ms < math.inf else "fails" for ms in (ours, *theirs))
            rows.append([title(prototxt), str(batch), *cells, f"{min(theirs) / ours:.2f}"])
    return rows


def with_models(job: Job, prototxt: Path, batch: int, folder: Path) -> Job:
    """Writes the net with random weights, in Caffe's files and in ONNX's."""
    message, name, shape = computing_part(prototxt, batch, job["sides"][1:] * 2 if job["sides"] else ())
    net, weights = folder / "net.prototxt", folder / "net.caffemodel"
    net.write_text(text_format.MessageToString(message))
    convert([net], weights, Options(random_weights=True))
    convert([net, weights], folder / "net.onnx", Options(fixed_shape=not job["sides"]))
    return job | {"net": title(prototxt), "folder": str(folder), "input": name, "shape": shape}


def _times(job: Job) -> list[float]:
    """Each engine's time. OpenCV's is infinite where it lacks a fork's layer, or gives that another meaning."""
    peers = PEERS[job["precision"]]
    jobs = [(sys.executable, job | {"engine": "netrun"})]
    jobs += [(f"{job['peers']}/bin/python", job | {"engine": peer}) for peer in peers]
    results = measure_in_turn(jobs, "inference_worker.py")
    for engine, result in zip(peers, results[1:], strict=True):
        if not math.isclose(result["norm"], results[0]["norm"], rel_tol=TOLERANCE[job["precision"]]):
            if engine != "OpenCV":
                raise click.ClickException(f"{engine}'s outputs for {job['net']} differ from netrun's")
            result["ms"] = math.inf
    return [result["ms"] for result in results]
