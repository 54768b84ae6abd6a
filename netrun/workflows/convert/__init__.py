"""Converts a model between formats, for `netrun convert`: picks the conversion that the given files call for."""

from collections.abc import Sequence
from pathlib import Path

from netrun.convert import file_kinds
from netrun.errors import require
from netrun.formats.files import PathLike
from netrun.workflows.convert import arrays, nets
from netrun.workflows.convert.job import Conversion, ConversionJob, Options

__all__ = ["Conversion", "Options", "convert"]


def convert(files: Sequence[PathLike], output: PathLike, options: Options | None = None) -> Conversion:
    """Convert a net, its weights, both, an ONNX model or a mean file. The result is checked before it appears."""
    job = ConversionJob(file_kinds.by_kind(files), Path(output), options or Options())
    kinds, to, o = job.files, job.to, job.options
    require(kinds, "give the files to convert")
    given = " and ".join(map(str, kinds.values()))
    require(not o.fold or (to == "caffemodel" and "onnx" not in kinds), "--fold goes from Caffe to a .caffemodel")
    require(o.iteration is None or to == "solverstate", "--iteration is for writing a .solverstate")
    require(not (o.random_weights and kinds.keys() - {"prototxt"}), "--random-weights takes a prototxt alone")
    if kinds.keys() & {"npy", "binaryproto"} or to in ("npy", "binaryproto"):
        require({*kinds, to} == {"npy", "binaryproto"}, f"{given} cannot become {to}; a mean file and .npy go together")
        arrays.convert_mean(job)
    elif "onnx" in kinds:
        require(to in ("prototxt", "caffemodel"), f"{given} can become only a .prototxt and a .caffemodel")
        nets.import_onnx(job)
    elif to in ("onnx", "pytorch"):
        nets.export_net(job)
    elif to == "prototxt":
        nets.write_deploy(job)
    elif to == "solverstate":
        require("minerva" in kinds, f"{given} cannot become a solverstate; a Minerva snapshot can")
        arrays.import_momentum(job)
    elif o.fold:
        nets.write_folded(job)
    else:
        arrays.move_weights(job)
    return job.result
