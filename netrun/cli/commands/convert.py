"""`netrun convert`"""

from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags
from netrun.cli.options.flags import flag
from netrun.cli.options.shape_flag import input_shape

FORMATS = (
    "onnx",
    "pytorch",
    "caffemodel",
    "prototxt",
    "safetensors",
    "npz",
    "minerva",
    "solverstate",
    "npy",
    "binaryproto",
)


@netrun.command()
@click.argument("files", nargs=-1, required=True)
@flag("output", "-o", required=True, metavar="OUT", help="Its suffix picks the format.")
@flag("to", type=click.Choice(FORMATS), metavar="FORMAT", help=f"Whatever the suffix: {', '.join(FORMATS)}.")
@input_shape
@flag("fixed_shape", is_flag=True, help="Leave no size of the inputs free.")
@flag("fold", is_flag=True, help="Fold BatchNorm and Scale into the layers before them; writes a prototxt too.")
@flag("allow_unfilled", is_flag=True, help="Go on even if some layers get no weights.")
@flag("random_weights", is_flag=True, help="Make up the weights, to try or time a net.")
@flag("iteration", type=click.IntRange(0, 2**31 - 1), help="That of a Minerva snapshot, for its solverstate.")
@flags.level
@flags.stage
def convert(files: list[str], output: str, level: int | None, **options: Any) -> None:
    """Convert a model to or from ONNX, PyTorch and other formats, and check the result.

    \b
    netrun convert deploy.prototxt weights.caffemodel -o model.onnx
    netrun convert deploy.prototxt weights.caffemodel -o model.py
    netrun convert model.onnx -o model.prototxt
    netrun convert weights.caffemodel -o weights.safetensors
    """
    from netrun.workflows.convert import Options, convert

    result = convert(files, output, Options(level=level or 0, **options))
    print(f"Wrote {' and '.join(map(str, result.files))}", *result.notes, f"Checked: {result.check}", sep="\n")
