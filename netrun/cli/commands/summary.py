"""The commands that show a net without running it: `netrun summary` and `netrun draw`."""

from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, shape_flag
from netrun.cli.options.flags import flag, one_of
from netrun.errors import NetrunError


def _choosing_a_net(command: Any) -> Any:
    phase = flags.phase_flag(help="Default: TRAIN, if the net can be trained.")
    return phase(flags.net_layers(shape_flag.input_shape(command)))


@netrun.command()
@click.argument("net")
@click.argument("weights_file", metavar="[WEIGHTS]", required=False)
@flag("weights", metavar="FILE", help="A caffemodel, for its statistics and histograms.")
@_choosing_a_net
def summary(net: str, weights_file: str | None, weights: str | None, **choice: Any) -> None:
    """List a net's layers, shapes, parameters, FLOPs and likely mistakes.

    NET is a net, a solver or a caffemodel. No data is needed, and no Python layer is imported.
    """
    from netrun.cli.output.summary_table import summary_lines
    from netrun.workflows.summary import summarise

    found = summarise(net, one_of("weights", weights_file, weights) if weights_file else weights, **choice)
    click.echo("\n".join(summary_lines(found)))
    if found.errors:
        raise NetrunError(f"{net}: the net cannot be built; see the errors above")


@netrun.command()
@click.argument("net")
@flag("output", "-o", required=True, metavar="FILE", help="Its ending gives the format: .svg, .png, .pdf or .dot.")
@flag("rankdir", type=click.Choice(["TB", "LR", "BT", "RL"]), default="TB", show_default=True, help="The direction.")
@_choosing_a_net
def draw(net: str, output: str, rankdir: str, **choice: Any) -> None:
    """Draw a net's layers and shapes.

    NET is a net or a solver. No data is needed, and no Python layer is imported.
    """
    from netrun.workflows.drawing import draw

    draw(net, output, rankdir, **choice)
