"""The commands that rewrite a model in another format or syntax: `netrun convert` and `netrun upgrade`."""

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
@flag("opset", type=click.IntRange(11), help="ONNX's version of the operators; by default the oldest that will do.")
@flag("forks", is_flag=True, help="From ONNX, also write the layers that only Caffe's forks have.")
@flags.allow_unfilled
@flag("random_weights", is_flag=True, help="Make up the weights, to try or time a net.")
@flag("iteration", type=click.IntRange(0, 2**31 - 1), help="That of a Minerva snapshot, for its solverstate.")
@flags.net_layers
def convert(files: list[str], output: str, **options: Any) -> None:
    """Convert a model to or from ONNX, PyTorch and other formats, and check the result.

    \b
    netrun convert deploy.prototxt weights.caffemodel -o model.onnx
    netrun convert deploy.prototxt weights.caffemodel -o model.py
    netrun convert model.onnx -o model.prototxt
    netrun convert weights.caffemodel -o weights.safetensors
    """
    from netrun.workflows.convert import Options, convert

    result = convert(files, output, Options(**options))
    print(f"Wrote {' and '.join(map(str, result.files))}", *result.notes, f"Checked: {result.check}", sep="\n")


@netrun.command()
@click.argument("source", metavar="IN")
@click.argument("target", metavar="[OUT]", required=False)
def upgrade(source: str, target: str | None) -> None:
    """Rewrite an old net, solver or caffemodel in today's form.

    Without OUT, the file is replaced, and the original is kept as IN.old.
    """
    from netrun.workflows import upgrade as workflow

    changed, original = workflow.upgrade(source, target)
    if changed:
        click.echo(f"Wrote {target or source}" + f"; the original is {original}" * bool(original))
    else:
        click.echo(f"{source} is in today's form already")
