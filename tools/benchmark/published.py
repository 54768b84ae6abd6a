"""Makes a benchmark net, and its PyTorch twin, of any deploy prototxt."""

from pathlib import Path

from benchmark.jobs import Job
from google.protobuf import text_format

from netrun.formats.definitions.prototxt import read_net
from netrun.net.definition.deploy import deploy_net
from netrun.workflows.convert import Options, convert

BATCH = 8


def with_published_net(job: Job, prototxt: Path, folder: Path) -> Job:
    """Every weight learns, BatchNorm uses each batch's statistics, and the loss is the last blob's mean square."""
    [(name, (_, *sides))] = deploy_net(read_net(prototxt)).inputs.items()
    net = deploy_net(read_net(prototxt), {name: (BATCH, *sides)}).definition.message
    if net.layer[-1].type == "Softmax":
        del net.layer[-1]
    for layer in net.layer:
        layer.ClearField("param")
        if layer.type == "BatchNorm":
            layer.batch_norm_param.ClearField("use_global_stats")
    path, weights, module = (folder / f"net.{suffix}" for suffix in ("prototxt", "caffemodel", "py"))
    path.write_text(text_format.MessageToString(net))
    convert([path], weights, Options(random_weights=True))
    convert([path, weights], module)
    scores = net.layer[-1].top[0]
    net.layer.add(name="squares", type="Power", bottom=[scores], top=["squares"], power_param={"power": 2})
    mean = {"operation": "MEAN"}
    net.layer.add(
        name="loss", type="Reduction", bottom=["squares"], top=["loss"], loss_weight=[1], reduction_param=mean
    )
    path.write_text(text_format.MessageToString(net))
    files = {"prototxt": str(path), "weights": str(weights), "module": str(module)}
    return job | files | {"net": net.name or prototxt.stem, "shape": [BATCH, *sides]}
