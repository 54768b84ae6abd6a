"""The conversions that write a net: to ONNX or PyTorch, from ONNX, to a deploy net, and to a changed Caffe net."""

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format

from netrun.convert import (
    check,
    loading,
    rules,  # noqa: F401 (the rules register themselves)
)
from netrun.convert.check import Expected, MismatchError
from netrun.convert.export import export, objection
from netrun.convert.fold import Folded, Origins, fold
from netrun.convert.free_axes import Axes
from netrun.convert.from_onnx import Importer
from netrun.convert.model import Model, Top
from netrun.convert.targets.onnx_metadata import metadata_of, read_onnx_card
from netrun.convert.targets.onnx_precision import PER_CHANNEL_OPSET
from netrun.convert.targets.to_onnx import OLDEST_OPSET, OnnxTarget
from netrun.convert.targets.to_torch import TorchTarget
from netrun.convert.targets.vocabulary import Target
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.schema import Message
from netrun.formats.weights import caffemodel
from netrun.formats.weights.blobs import Floats
from netrun.formats.weights.named_arrays import Weights, write_caffemodel
from netrun.workflows.convert.arrays import move_weights
from netrun.workflows.convert.job import ConversionJob, Options
from netrun.workflows.convert.narrowing import narrow


def export_net(job: ConversionJob) -> None:
    job.name_files(*[".safetensors"] * (job.to == "pytorch"))  # a clash is refused before the work
    o, load = job.options, functools.partial(job.model, job.deployment.definition, objection)
    target, trials, origins = _exported(job, load())
    with job.staged(*target.beside(job.output)) as paths:
        path = _scratch(paths[0]) if o.half or o.int8 else paths[0]
        target.write(path)  # which frees the source's weights
        with target.opened(path) as run:
            results = [_traced(run(trial.inputs).items(), origins) for trial in trials]
        job.result.check = str(check.verdict(trials, results, load))
        if o.half or o.int8:
            narrow(job, path, paths, trials[0].inputs)


def _exported(job: ConversionJob, source: Model) -> tuple[Target, list[Expected], Origins]:
    o, model, origins = job.options, source, Origins()
    if o.fold or o.half or o.int8:  # BatchNorm's statistics often do not fit a narrow type
        net, arrays, origins = _folded(job, source)
        model = loading.load_model(NetDefinition(net, source.path, {}), loading.filling(lambda: arrays, ""))
    axes, opset = Axes(model), o.opset or (PER_CHANNEL_OPSET if o.int8 else OLDEST_OPSET)
    to_onnx = functools.partial(OnnxTarget, opset, metadata_of(job.final_card))
    target, free = export(model, axes, to_onnx if job.to == "onnx" else TorchTarget, o.fixed_shape)
    shapes = {name: " x ".join(map(str, sizes)) or "a scalar" for name, sizes in axes.declared(free).items()}
    job.result.notes[:0] = (f"The input {name!r} is {text}" for name, text in shapes.items())
    for wired in (wired for wired in model.layers if wired.layer.gives_boxes and job.to == "onnx"):
        job.result.notes.append(
            f"OpenCV 4 and many compilers lack the operators for {wired.layer.name!r}; to cut the net before it, "
            f"give --fixed-shape --outputs {','.join(wired.bottoms)}"
        )
    return target, check.trials(source, axes.trials(free)), origins


def _folded(job: ConversionJob, model: Model) -> Folded:
    folded = fold(model)
    if len(folded.net.layer) < len(model.layers) or job.options.fold:
        job.result.notes.append(f"{len(model.layers)} layers became {len(folded.net.layer)}")
    return folded


def _traced(tops: Iterable[tuple[Top, Floats]], origins: Origins) -> dict[Top, Floats]:
    """A folded net's tops, as those of its source."""
    return {origins.get(top, top): values for top, values in tops}


def _scratch(place: Path) -> Path:
    """A place of the same name for a step on the way to a draft, which goes when the draft does."""
    return Path(tempfile.mkdtemp(dir=place.parent), place.name)


def write_deploy(job: ConversionJob) -> None:
    net = job.deployment.definition.message
    with job.staged() as (path,):
        _write_net(path, net)
    job.result.check = "the net reads back the same"


def write_changed(job: ConversionJob) -> None:
    """Writes the net with its weights, once it is folded, cut or given its preprocessing."""
    load, direct = functools.partial(job.model, job.deployment.definition), job.to in ("prototxt", "caffemodel")
    with job.staged(".caffemodel" if job.to == "prototxt" else ".prototxt") as paths:
        net_path, last_path = paths if job.to == "prototxt" else paths[::-1]
        weights_path, model = last_path if direct else _scratch(last_path), load()
        net, arrays, origins = _folded(job, model) if job.options.fold else fold(model, runs=False)
        _write_pair(net_path, weights_path, net, arrays, job.final_card.packed())
        trials = check.trials(model, [model.inputs])
        del model, arrays
        again = _load_pair(net_path, weights_path)
        job.result.check = str(check.verdict(trials, (_traced(again.run(t.inputs), origins) for t in trials), load))
        if not direct:
            files = {"prototxt": net_path, "caffemodel": weights_path}
            move_weights(ConversionJob(files, last_path, Options(to=job.to)))


def import_onnx(job: ConversionJob) -> None:
    with job.staged(".prototxt" if job.to == "caffemodel" else ".caffemodel") as paths:
        net_path, weights_path = paths if job.to == "prototxt" else paths[::-1]
        importer = Importer(job.files["onnx"], job.options.input_shapes, job.options.forks, job.options.outputs)
        _write_pair(net_path, weights_path, importer.net, importer.weights, read_onnx_card(job.files["onnx"]).packed())
        model = _load_pair(net_path, weights_path)
        job.result.check = str(importer.check(model))
        job.result.notes += importer.notes(model)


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
