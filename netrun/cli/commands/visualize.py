"""The commands that draw what a trained net has learned: `netrun visualize`."""

from collections.abc import Callable
from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, image_flags, shape_flag
from netrun.cli.options.flags import flag
from netrun.cli.output.progress import shown_progress


@netrun.group()
def visualize() -> None:
    """Draw a trained net's filters, the patches that excite them, or a heat map."""


def _picture(default: str, count: int, counted: str) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        command = shape_flag.input_shape(flags.net_layers(command))
        command = flag("count", type=click.IntRange(1), default=count, show_default=True, help=counted)(command)
        command = flag("output", "-o", default=default, show_default=True, help="A .png, .svg, .pdf or .jpg.")(command)
        return click.argument("model")(click.argument("weights")(command))

    return decorate


def _shown_images(command: Any) -> Any:
    layer = flag("layer", metavar="NAME", help="Default: the last convolution.")
    return click.argument("images", nargs=-1)(layer(image_flags.preprocessing(flags.device(command))))


@visualize.command()
@_picture("filters.png", 256, "The most filters to draw.")
@flag("layer", metavar="NAME", help="Default: the first that has filters.")
@image_flags.rgb
def filters(output: str, **options: Any) -> None:
    """The weights of the first layer, as pictures."""
    from netrun.workflows.visualize import draw_filters

    draw_filters(output=output, **options)
    click.echo(f"Wrote {output}")


@visualize.command()
@_picture("patches.png", 64, "The most filters to draw.")
@flag("limit", type=click.IntRange(1), default=5000, show_default=True, help="The most images to search.")
@_shown_images
def patches(output: str, count: int, limit: int, **options: Any) -> None:
    """The nine patches that excite each filter most.

    IMAGES are files or folders. Without any, the data of the net's TEST phase is searched.
    """
    from netrun.workflows.visualize import Subject, draw_patches

    with shown_progress("images") as progress:
        draw_patches(Subject(**options), output, count, limit, progress)
    click.echo(f"Wrote {output}")


@visualize.command()
@_picture("heatmap.png", 12, "The most images to draw.")
@_shown_images
def heatmap(output: str, count: int, **options: Any) -> None:
    """Where in each image a layer responds.

    IMAGES are files or folders. Without any, the first records of the net's TEST phase are drawn.
    """
    from netrun.workflows.visualize import Subject, draw_heat_maps

    draw_heat_maps(Subject(**options), output, count)
    click.echo(f"Wrote {output}")
