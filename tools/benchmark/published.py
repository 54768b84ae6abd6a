"""Finds the deploy nets in a folder, and makes a benchmark net, and its PyTorch twin, of any one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmark.jobs import Job
from google.protobuf import text_format

from netrun.errors import NetrunError
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.schema import Message
from netrun.net.definition.deploy import deploy_net
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.wiring import NetChoice
from netrun.plan.cost import flops
from netrun.plan.graph import Shape
from netrun.workflows.convert import Options, convert

BATCH = 8
LEAST_FLOPS = 1e6  # for an image; a smaller net measures only the cost of a call
DECODING = "PriorBox", "DetectionOutput"  # their time depends on trained weights, and ONNX has no layer for them


def with_folders_opened(nets: Sequence[str], half: int | None, most_flops: float) -> Iterator[str]:
    """Each folder gives the deploy nets in and below it, or every second one of them. Copies of a net count once."""
    for net in nets:
        if not Path(net).is_dir():
            yield net
            continue
        found: dict[int, Path] = {}
        for path in sorted(Path(net).rglob("*.prototxt")):
            if (work := _flops(path)) >= LEAST_FLOPS:
                found.setdefault(work, path)
        chosen = [*found][half - 1 :: 2] if half else found
        yield from (str(found[work]) for work in chosen if work <= most_flops)


def _flops(path: Path) -> int:
    """For one image, or 0 if this is no deploy net that takes just that."""
    try:
        deployment = deploy_net(read_net(path))
        if deployment.derived or [len(shape) for shape in deployment.inputs.values()] != [4]:
            return 0
        [(name, shape)] = deployment.inputs.items()
        graph = NetGraph.of(NetChoice(deployment.definition, schema.TEST), {name: (1, *shape[1:])}).check()
    except NetrunError:
        return 0
    return sum(map(flops, graph.nodes))


def title(prototxt: Path) -> str:
    """Many nets have no name, or another net's, and many files are called deploy.prototxt."""
    return prototxt.parent.name.split("__")[-1] if prototxt.stem == "deploy" else prototxt.stem


def computing_part(prototxt: Path, batch: int, sides: Shape = ()) -> tuple[Message, str, Shape]:
    """The net without a detector's decoding, and its input's name and shape."""
    [(name, shape)] = deploy_net(read_net(prototxt)).inputs.items()
    shape = (batch, shape[1], *(sides or shape[2:]))
    net, dropped = deploy_net(read_net(prototxt), {name: shape}).definition.message, set()
    for layer in list(net.layer):
        if layer.type in DECODING or dropped.intersection(layer.bottom):
            dropped.update(layer.top)
            net.layer.remove(layer)
    return net, name, shape


def with_published_net(job: Job, prototxt: Path, folder: Path) -> Job:
    """Every weight learns, BatchNorm uses each batch's statistics, and the loss is the outputs' mean squares."""
    net, _, shape = computing_part(prototxt, BATCH)
    if net.layer[-1].type == "Softmax":
        del net.layer[-1]
    outputs: dict[str, None] = {}
    for layer in net.layer:
        layer.ClearField("param")
        if layer.type == "BatchNorm":
            layer.batch_norm_param.ClearField("use_global_stats")
        outputs = {name: None for name in outputs if name not in layer.bottom} | dict.fromkeys(layer.top)
    path, weights, module = (folder / f"net.{suffix}" for suffix in ("prototxt", "caffemodel", "py"))
    path.write_text(text_format.MessageToString(net))
    convert([path], weights, Options(random_weights=True))
    convert([path, weights], module)
    for name in outputs:
        squares, loss, mean = f"{name} squared", f"{name} loss", {"operation": "MEAN"}
        net.layer.add(name=squares, type="Power", bottom=[name], top=[squares], power_param={"power": 2})
        net.layer.add(name=loss, type="Reduction", bottom=[squares], top=[loss], loss_weight=[1], reduction_param=mean)
    path.write_text(text_format.MessageToString(net))
    files = {"prototxt": str(path), "weights": str(weights), "module": str(module)}
    return job | files | {"net": title(prototxt), "shape": shape}
