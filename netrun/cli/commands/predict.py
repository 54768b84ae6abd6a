"""The command that runs a trained net on images, and prints the results as text or JSON: `netrun predict`."""

import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, image_flags, shape_flag
from netrun.cli.options.flags import flag
from netrun.errors import NetrunError
from netrun.workflows.presentation.text import printable

if TYPE_CHECKING:
    from netrun.workflows.predict import Found, Prediction


@netrun.command()
@click.argument("model")
@click.argument("weights")
@click.argument("images", nargs=-1, required=True)
@flag("labels", metavar="FILE", help="The classes' names: one a line, or an SSD label map.")
@image_flags.preprocessing
@flag("top", type=click.IntRange(1), default=5, show_default=True, metavar="N", help="Classes to print.")
@flag("threshold", type=float, default=0.5, show_default=True, help="The lowest score of a box to print.")
@flag("blob", metavar="NAME", help="The blob that holds the result, if the net has several.")
@flag("json", "as_json", is_flag=True, help="Print a JSON array, with an object for each image.")
@flag("raw", is_flag=True, help="Print the outputs' values as they are, in JSON.")
@flag("draw", metavar="DIR", help="Write each image with its boxes or its mask over it, and masks as palette PNGs.")
@flag("batch_size", type=click.IntRange(1), metavar="N", help="Images in a pass. Default: by the net's size.")
@flags.allow_unfilled
@shape_flag.input_shape
@flags.net_layers
@flags.device
def predict(as_json: bool, **options: Any) -> None:
    """Print the top classes, the boxes or the mask's classes that a trained net finds in images.

    IMAGES are files or folders. MODEL is a deploy or training net. Weights that netrun trained carry their
    preprocessing and class names.
    """
    from netrun.workflows.predict import predict

    as_json, count, failed = as_json or options["raw"], 0, 0
    for count, result in enumerate(predict(**options), 1):
        if result.error:
            failed += 1
            click.echo(printable(f"netrun: {result.image}: {result.error}"), err=True)
        if as_json:
            print("[" if count == 1 else ",", json.dumps(_as_object(result)))
        elif not result.error:
            print("\n".join(map(printable, _lines(result))))
    if as_json:
        print("]")
    if failed:
        raise NetrunError(f"{failed} of {count} images could not be used")


def _lines(result: "Prediction") -> Iterator[str]:
    yield result.image
    for found in result.found:
        corners = "  at {:.0f},{:.0f} to {:.0f},{:.0f}".format(*found.box) if found.box else ""
        yield f"  {found.score:{'7.2%' if result.shares else '7.4f'}}  {found.name}{corners}"
    if result.boxes == []:
        yield "  nothing found"


def _as_object(result: "Prediction") -> dict[str, Any]:
    def described(found: "Found") -> dict[str, Any]:
        box = {"box": _rounded(list(found.box))} if found.box else {}
        return {
            "class": found.number,
            "label": found.label,
            "share" if result.shares else "score": _rounded(found.score),
        } | box

    if result.error:
        return {"image": result.image, "error": result.error}
    if result.outputs:
        return {"image": result.image, "outputs": {name: _rounded(x.tolist()) for name, x in result.outputs.items()}}
    key = "classes" if result.classes else "mask" if result.shares else "boxes"
    return {"image": result.image, key: list(map(described, result.found))}


def _rounded(values: Any) -> Any:
    """To float32's digits. JSON has no NaN or infinity."""
    if isinstance(values, list):
        return list(map(_rounded, values))
    return float(f"{values:.7g}") if math.isfinite(values) else None
