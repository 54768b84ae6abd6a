"""The conversions that write a net: to ONNX or PyTorch, from ONNX, to a deploy net, and with BatchNorm folded."""

import functools
from collections.abc import Callable
from pathlib import Path

from google.protobuf import text_format

from netrun.convert import (
    check,
    loading,
    rules,  # noqa: F401 (the rules register themselves)
)
from netrun.convert.check import Expected, MismatchError, sample_inputs
from netrun.convert.export import export, objection
from netrun.convert.fold import fold
from netrun.convert.free_axes import Axes
from netrun.convert.from_onnx import Importer
from netrun.convert.model import Model
from netrun.convert.targets.to_onnx import OLDEST_OPSET, OnnxTarget
from netrun.convert.targets.to_torch import TorchTarget
from netrun.convert.targets.vocabulary import Target
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.schema import Message
from netrun.formats.weights import caffemodel
from netrun.formats.weights.named_arrays import Weights, write_caffemodel
from netrun.workflows.convert.job import ConversionJob


def export_net(job: ConversionJob) -> None:
    new_target = functools.partial(OnnxTarget, job.options.opset or OLDEST_OPSET) if job.to == "onnx" else TorchTarget
    load = functools.partial(job.model, job.deployment().definition, objection)
    target, trials = _exported(job, load(), new_target)
    with job.staged(*target.beside(job.output)) as (path, *_):
        target.write(path)  # which frees the source's weights
        with target.opened(path) as run:
            results = [run(trial.inputs) for trial in trials]
        job.result.check = str(check.verdict(trials, results, load))


def _exported(job: ConversionJob, model: Model, new_target: Callable[[], Target]) -> tuple[Target, list[Expected]]:
    axes = Axes(model)
    target, free = export(model, axes, new_target, job.options.fixed_shape)
    shapes = {name: " x ".join(map(str, sizes)) or "a scalar" for name, sizes in axes.declared(free).items()}
    job.result.notes[:0] = (f"The input {name!r} is {text}" for name, text in shapes.items())
    return target, check.trials(model, axes.trials(free))


def write_deploy(job: ConversionJob) -> None:
    net = job.deployment().definition.message
    with job.staged() as (path,):
        _write_net(path, net)
    job.result.check = "the net reads back the same"


def write_folded(job: ConversionJob) -> None:
    load = functools.partial(job.model, job.deployment().definition)
    with job.staged(".prototxt") as (weights_path, net_path):
        model = load()
        net, arrays, origins = fold(model)
        _write_pair(net_path, weights_path, net, arrays, job.card.packed())
        job.result.notes.append(f"{len(model.layers)} layers became {len(net.layer)}")
        expected = Expected(model, sample_inputs(model, model.inputs))
        del model, arrays
        seen = {origins[top]: values for top, values in _load_pair(net_path, weights_path).run(expected.inputs)}
        job.result.check = str(expected.compare(seen, load))


def import_onnx(job: ConversionJob) -> None:
    with job.staged(".prototxt" if job.to == "caffemodel" else ".caffemodel") as paths:
        net_path, weights_path = paths if job.to == "prototxt" else paths[::-1]
        importer = Importer(job.files["onnx"], job.options.input_shapes)
        _write_pair(net_path, weights_path, importer.net, importer.weights)
        checker = importer.checker()
        del importer
        job.result.check = str(checker(_load_pair(net_path, weights_path)))


def _write_net(path: Path, net: Message) -> None:
    path.write_bytes(text_format.MessageToBytes(net, as_utf8=True))
    if read_net(path).message != net:
        raise MismatchError("the prototxt does not read back as it was; nothing was written")


def _write_pair(net_path: Path, weights_path: Path, net: Message, arrays: Weights, card: bytes = b"") -> None:
    _write_net(net_path, net)
    write_caffemodel(weights_path, arrays, net, card=card)


def _load_pair(net_path: Path, weights_path: Path) -> Model:
    read = functools.partial(caffemodel.read_weights, weights_path)
    return loading.load_model(read_net(net_path), loading.filling(read, weights_path.name))
