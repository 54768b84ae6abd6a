"""Reads a Caffe model from files or from memory, with the arguments of OpenCV's two functions."""

import os
from typing import Any

from netrun.dnn.layers import read_layers
from netrun.dnn.net import Net, as_opencv_error
from netrun.errors import require
from netrun.formats.files import Buffer, PathLike


def readNetFromCaffe(
    prototxt: Any = None, caffeModel: Any = None, *, bufferProto: Any = None, bufferModel: Any = None
) -> Net:
    """Returns the net in a prototxt, with the weights in a caffemodel. Each is a path, or a buffer of bytes."""
    with as_opencv_error():
        definition, weights = _file("prototxt", prototxt, bufferProto), _file("caffemodel", caffeModel, bufferModel)
        require(definition, "readNetFromCaffe needs a prototxt")
        assert definition
        return Net(read_layers(definition, weights))


def readNet(*arguments: Any, **named: Any) -> Net:
    """Takes (model, config, framework), with the two files in either order, or ("caffe", bufferModel, bufferConfig)."""
    with as_opencv_error():
        files = _caffe_files(*arguments, **named)
        require(files, 'readNet needs a .prototxt or a .caffemodel, or else the framework "caffe"')
        assert files
        return readNetFromCaffe(*files)


def is_caffe(*arguments: Any, **named: Any) -> bool:
    """Whether these arguments of `readNet` are for a Caffe model."""
    return _caffe_files(*arguments, **named) is not None


def _caffe_files(model: Any = "", config: Any = "", framework: Any = "", *_: Any, **named: Any) -> Any:
    """The prototxt and the caffemodel, or None."""
    if _text(model).lower() == "caffe":
        model, config, framework = config, framework, model
    model, config = named.get("bufferModel", model), named.get("bufferConfig", config)
    first, second = (_text(file).rpartition(".")[2] for file in (model, config))
    if first == "prototxt" or second == "caffemodel":
        return model, config
    return (
        (config, model)
        if first == "caffemodel" or second == "prototxt" or _text(framework).lower() == "caffe"
        else None
    )


def _text(argument: Any) -> str:
    return os.fsdecode(argument) if isinstance(argument, str | os.PathLike) else ""


def _file(kind: str, given: Any, buffer: Any) -> PathLike | None:
    given = given if buffer is None else buffer
    if given is None or isinstance(given, str | os.PathLike):
        return given or None
    return Buffer(f"the {kind} in memory", bytes(given)) if len(given) else None
