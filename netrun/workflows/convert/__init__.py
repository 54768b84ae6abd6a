"""Converts a model between formats, for `netrun convert`: picks the conversion that the given files call for."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from netrun.convert import file_kinds
from netrun.errors import require
from netrun.formats import outputs
from netrun.formats.files import PathLike
from netrun.workflows.convert import arrays, nets
from netrun.workflows.convert.job import Conversion, ConversionJob, Options
from netrun.workflows.image_files import Overrides

__all__ = ["Conversion", "Options", "convert"]


def convert(files: Sequence[PathLike], output: PathLike, options: Options | None = None) -> Conversion:
    """Convert a net, its weights, both, an ONNX model or a mean file. The result is checked before it appears."""
    job = ConversionJob(file_kinds.by_kind(files), Path(output), options or Options())
    kinds, to, o = job.files, job.to, job.options
    require(kinds, "give the files to convert")
    given = " and ".join(map(str, kinds.values()))
    changed = o.fold or o.preprocess or o.overrides != Overrides()
    _require_fitting_flags(job, changed)
    if kinds.keys() & {"npy", "binaryproto"} or to in ("npy", "binaryproto"):
        require({*kinds, to} == {"npy", "binaryproto"}, f"{given} cannot become {to}; a mean file and .npy go together")
        arrays.convert_mean(job)
    elif "onnx" in kinds:
        require(to in ("prototxt", "caffemodel"), f"{given} can become only a .prototxt and a .caffemodel")
        if changed:
            return _import_and_change(job)
        nets.import_onnx(job)
    elif to in ("onnx", "pytorch"):
        nets.export_net(job)
    elif changed or (o.outputs and (job.weights_kind or to != "prototxt")):
        nets.write_changed(job)
    elif to == "prototxt":
        nets.write_deploy(job)
    elif to == "solverstate":
        require("minerva" in kinds, f"{given} cannot become a solverstate; a Minerva snapshot can")
        arrays.import_momentum(job)
    else:
        arrays.move_weights(job)
    return job.result


def _require_fitting_flags(job: ConversionJob, changed: bool) -> None:
    kinds, to, o = job.files, job.to, job.options
    require(
        not ((changed or o.outputs) and to in ("solverstate", "npy", "binaryproto")),
        f"--fold, --outputs and the preprocessing flags change a net, which a .{to} does not hold",
    )
    require(to == "onnx" or not (o.opset or o.half or o.int8), "--opset, --half and --int8 are for writing ONNX")
    require(not (o.half and o.int8), "give --half or --int8, not both")
    require(o.half or o.int8 or not o.images, "--images is for --half and --int8")
    require("onnx" in kinds or not o.forks, "--forks is for reading ONNX")
    require(o.iteration is None or to == "solverstate", "--iteration is for writing a .solverstate")
    require(not (o.random_weights and kinds.keys() - {"prototxt"}), "--random-weights takes a prototxt alone")
    require(not (o.random_weights and o.preprocess), "give --random-weights or --preprocess, not both")


def _import_and_change(job: ConversionJob) -> Conversion:
    o, files = job.options, list(job.files.values())
    outputs.check([job.output], files)
    with tempfile.TemporaryDirectory() as folder:
        plain = replace(o, to=None, fold=False, preprocess=False, overrides=Overrides())
        imported = convert(files, Path(folder, f"{files[0].stem}.prototxt"), plain)
        result = convert(imported.files, job.output, replace(o, input_shapes=None, outputs=(), forks=False))
    return replace(result, check=f"{imported.check}; once changed, {result.check}")
