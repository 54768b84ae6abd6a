"""What drawings of nets have in common: how a layer looks, and running Graphviz."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from netrun.errors import NetrunError, require
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.formats.schema import Message
from netrun.layer_types import LayerType, role_of, type_of
from netrun.net.definition.probe import probe
from netrun.plan import ops
from netrun.plan.graph import Shape

_COLORS = {  # by the options that a layer reads
    "#f9c9b6": ("convolution_param",),
    "#dcc6ec": ("inner_product_param", "embed_param", "recurrent_param"),
    "#f7e8a4": ("pooling_param", "roi_pooling_param"),
}
_SOURCE_FORMATS = ("dot", "gv", "raw")


def fill_color(layer: Message) -> str:
    if layer.top and layer.top == layer.bottom:
        return "#cde9c5"
    if not layer.bottom or role_of(layer).judges:
        return "#e4e4e4"
    return choose_color_by_layertype(layer.type)


def choose_color_by_layertype(layertype: str) -> str:
    own = LayerType.types.get(layertype, LayerType).options
    return next((color for color, options in _COLORS.items() if set(options) & set(own)), "#c5ddf2")


def described(layer: Message) -> tuple[str, dict[str, Shape]]:
    """A layer's type, with its method if it pools, and the sizes of its sliding window if it has one."""
    with suppress(NetrunError):  # a net that cannot run can still be drawn
        probed = probe(layer)
        # MAX is the default, which a user's own pooling layer need not follow.
        largest = all(isinstance(node.op, ops.MaxPool | ops.MaxPoolPositions) for node in probed.layer.nodes)
        stated = "pooling_param" in type_of(layer).options and (largest or layer.pooling_param.HasField("pool"))
        return f"{schema.enum_name(layer.pooling_param, 'pool')} " * stated + layer.type, probed.window_sizes()
    return layer.type, {}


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
