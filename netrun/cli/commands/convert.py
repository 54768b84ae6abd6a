"""The commands that rewrite a model, `netrun convert` and `netrun upgrade`, and `netrun compare`."""

from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, image_flags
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


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@netrun.command()
@click.argument("files", nargs=-1, required=True)
@flag("output", "-o", required=True, metavar="OUT", help="Its suffix picks the format.")
@flag("to", type=click.Choice(FORMATS), metavar="FORMAT", help=f"Whatever the suffix: {', '.join(FORMATS)}.")
@input_shape
@flag("fixed_shape", is_flag=True, help="Leave no size of the inputs free.")
@flag("fold", is_flag=True, help="Fold BatchNorm and Scale into the layers before them.")
@flag("outputs", type=_names, default="", metavar="BLOB,...", help="Cut the net at these blobs.")
@flag("preprocess", is_flag=True, help="Build in the mean, the scale and the order of the channels.")
@image_flags.preprocessing
@flag("half", is_flag=True, help="Write ONNX that computes in float16.")
@flag("int8", is_flag=True, help="Write quantised ONNX, calibrated on the net's test data or on --images.")
@flag("images", metavar="FOLDER", help="To calibrate and score --half and --int8 on.")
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
    if result.narrowing:
        print(result.narrowing)


@netrun.command()
@click.argument("files", metavar="A B", nargs=-1, required=True)
@flag("images", multiple=True, metavar="PATH", help="An image or a folder, in place of random inputs; may be repeated.")
@flag("tolerance", type=click.FloatRange(0), default=1e-4, show_default=True, help="Of a blob's largest value.")
@image_flags.preprocessing
@input_shape
@flags.allow_unfilled
@flags.net_layers
def compare(files: list[str], images: list[str], tolerance: float, **options: Any) -> None:
    """Run two models, Caffe or ONNX, on the same inputs, and show where they part. If they do, exit with 1.

    \b
    netrun compare deploy.prototxt weights.caffemodel model.onnx
    netrun compare deploy.prototxt old.caffemodel new.caffemodel
    netrun compare model.onnx int8.onnx --images photos
    """
    from netrun.workflows.convert import Options
    from netrun.workflows.convert.compare import compare

    result = compare(files, images, Options(**options), tolerance)
    print(result)
    if result.first is not None:
        raise SystemExit(1)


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
