"""One forward pass, beside OpenCV's DNN module, ONNX Runtime and OpenVINO."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from benchmark.jobs import Job, Rows, measure_in_turn, prototxt_of

from netrun.formats.definitions.prototxt import read_net
from netrun.net.definition.deploy import deploy_net
from netrun.workflows.convert import Options, convert

NETS = "alexnet", "googlenet", "resnet50", "vgg16"
PEERS = "OpenCV", "ONNX Runtime", "OpenVINO"


def run(nets: Sequence[str], job: Job) -> Rows:
    if not job["peers"]:
        raise click.UsageError("--inference needs --peers")
    headings = ["Net", "Batch", "netrun, ms", "Every blob kept, ms", *(f"{peer}, ms" for peer in PEERS)]
    rows = [[*headings, "Ratio to OpenCV", "Ratio to the better other"]]
    for net in nets or NETS:
        [(name, shape)] = deploy_net(read_net(prototxt_of(net))).inputs.items()
        shape = (*shape[:2], *job["sides"][1:] * 2) if job["sides"] else shape
        for batch in job["batches"]:
            with tempfile.TemporaryDirectory() as folder:
                _write_models(prototxt_of(net), Path(folder), {name: (batch, *shape[1:])}, not job["sides"])
                ms = _times(job | {"net": net, "folder": folder, "input": name, "shape": [batch, *shape[1:]]})
            ours, _, opencv, *others = ms
            ratios = f"{opencv / ours:.2f}", f"{min(others) / ours:.2f}"
            rows.append(
                [
                    read_net(prototxt_of(net)).message.name or Path(net).stem,
                    str(batch),
                    *(f"{each:.4g}" for each in ms),
                    *ratios,
                ]
            )
    return rows


def _write_models(prototxt: Path, folder: Path, shapes: dict[str, tuple[int, ...]], fixed: bool) -> None:
    net, weights = folder / "net.prototxt", folder / "net.caffemodel"
    convert([prototxt], net, Options(input_shapes=shapes))
    convert([net], weights, Options(random_weights=True))
    convert([net, weights], folder / "net.onnx", Options(fixed_shape=fixed))


def _times(job: Job) -> list[float]:
    jobs = [(sys.executable, {"engine": "netrun", "setup": setup}) for setup in ("keep", "every blob")]
    jobs += [(f"{job['peers']}/bin/python", {"engine": peer}) for peer in PEERS]
    results = measure_in_turn([(python, job | own) for python, own in jobs], "inference_worker.py")
    norms = [result["norm"] for result in results]
    if not np.allclose(norms, norms[0], rtol=1e-3):
        raise click.ClickException(f"the engines' outputs for {job['net']} differ: their norms are {norms}")
    return [result["ms"] for result in results]
