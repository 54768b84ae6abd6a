"""What drawings of nets have in common: how a layer looks, and running Graphviz."""

import shutil
import subprocess
from pathlib import Path

from netrun.errors import NetrunError, require
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.formats.schema import Message

_COLORS = {
    "#f9c9b6": ("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution"),
    "#dcc6ec": ("InnerProduct", "Embed", "LSTM", "RNN"),
    "#f7e8a4": ("Pooling", "ROIPooling"),
}
_SOURCE_FORMATS = ("dot", "gv", "raw")


def fill_color(layer: Message) -> str:
    if layer.top and layer.top == layer.bottom:
        return "#cde9c5"
    if not layer.bottom or layer.type.endswith(("Loss", "Accuracy")):
        return "#e4e4e4"
    return choose_color_by_layertype(layer.type)


def choose_color_by_layertype(layertype: str) -> str:
    return next((color for color, kinds in _COLORS.items() if layertype in kinds), "#c5ddf2")


def kind_of(layer: Message) -> str:
    return f"{schema.enum_name(layer.pooling_param, 'pool')} Pooling" if layer.type == "Pooling" else layer.type


def check_direction(rankdir: str) -> None:
    require(rankdir in ("LR", "RL", "TB", "BT"), f"rankdir must be LR, RL, TB or BT, not {rankdir!r}")


def format_of(filename: PathLike) -> str:
    ext = Path(filename).suffix[1:].lower()
    require(ext, f"{filename} must end in a format, such as .png, .svg or .dot")
    return ext


def render(source: str, ext: str) -> bytes:
    """The picture in one of Graphviz's formats. "dot", "gv" and "raw" give its source, and need no Graphviz."""
    if ext in _SOURCE_FORMATS:
        return source.encode()
    if not shutil.which("dot"):
        raise NetrunError(f"Graphviz's `dot` is missing, and {ext} needs it; install graphviz, or draw to a .dot file")
    done = subprocess.run(["dot", f"-T{ext}"], input=source.encode(), capture_output=True)
    if done.returncode:
        raise NetrunError(f"Graphviz cannot draw the net: {' '.join(done.stderr.decode(errors='replace').split())}")
    return done.stdout
