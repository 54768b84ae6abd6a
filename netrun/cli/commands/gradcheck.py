"""The command that checks each layer's gradients, and prints its verdicts: `netrun gradcheck`."""

from typing import TYPE_CHECKING, Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, shape_flag
from netrun.cli.options.flags import flag
from netrun.errors import NetrunError
from netrun.workflows.presentation.text import printable

if TYPE_CHECKING:
    from netrun.workflows.gradcheck import Checked


def _show(checked: "Checked") -> None:
    layer, compared = checked.wired.layer, sum(finding.compared for finding in checked.findings)
    error = max((finding.error for finding in checked.findings), default=0)
    verdict = "WRONG" if checked.faults else "ok" if compared else "unknown"
    detail = f"{compared} values, largest error {error:.1e}" if compared else "no value could be compared"
    if not checked.findings:
        verdict, detail = "skipped", "it learns by a rule that is no derivative"
    click.echo(printable(f"{verdict:7} {layer.name:24} {layer.type:16} {detail}"))
    for fault in checked.faults:
        click.echo(f"        {fault}")


@netrun.command()
@click.argument("model", metavar="NET")
@flag("layer", "layers", multiple=True, metavar="NAME", help="Check only this layer; once for each.")
@flags.weights
@flag("samples", type=click.IntRange(1), default=10, show_default=True, help="Values to try in each blob.")
@flag("tolerance", type=click.FloatRange(0, min_open=True), default=1e-3, show_default=True, help="Relative.")
@flag("batch_size", type=click.IntRange(1), default=2, show_default=True, help="For the net's data layers.")
@flag("synthetic", is_flag=True, help="Use made-up data, even if the net's own is there.")
@shape_flag.input_shape
@flags.net_layers
def gradcheck(model: str, **options: Any) -> None:
    """Compare each layer's gradients with finite differences, in float64.

    This runs the net's Python layers.
    """
    from netrun.workflows.gradcheck import gradcheck

    results = gradcheck(model, after_layer=_show, **options)
    if wrong := [checked.wired for checked in results if checked.faults]:
        others = f", and so are those of {len(wrong) - 1} more layers" * (len(wrong) > 1)
        raise NetrunError(f"{wrong[0].place}: its gradients are wrong{others}")
    click.echo(f"Layers checked: {sum(bool(checked.findings) for checked in results)}; no gradient is wrong")
