"""The command that scores trained weights: `netrun test`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags
from netrun.cli.options.flags import flag, one_of


@netrun.command()
@click.argument("model_file", metavar="[MODEL]", required=False)
@click.argument("weights_files", metavar="[WEIGHTS]...", nargs=-1)
@flags.model
@flags.weights
@flag("iterations", type=click.IntRange(1), help="Batches to score. Default: exactly one pass over the data.")
@flags.allow_unfilled
@flag("multiview", is_flag=True, help="Let each image's centre, corners and their mirror images vote.")
@flag("confusion", is_flag=True, help="Print which classes are taken for which.")
@flag("confusion_file", metavar="FILE", help="Write the confusion matrix as a .csv, or draw it as a .png or .svg.")
@flag("labels", metavar="FILE", help="The classes' names, one a line.")
@flags.net_layers
@flags.device
def test(
    model_file: str | None,
    weights_files: list[str],
    model: str | None,
    weights: list[str],
    multiview: bool,
    confusion: bool,
    confusion_file: str | None,
    labels: str | None,
    **options: Any,
) -> None:
    """Score trained weights on the data of a net's TEST phase."""
    from netrun.cli.output.display import choose_display
    from netrun.formats.datasets.lists import read_names
    from netrun.workflows.evaluate import confusion as confusions
    from netrun.workflows.evaluate import evaluate

    model, weights = one_of("model", model_file, model), one_of("weights", weights_files, weights)
    names, inputs = (read_names(Path(labels)), [labels]) if labels else ([], [])
    with ExitStack() as stack:
        if confusion_file:
            write = stack.enter_context(confusions.confusion_file(confusion_file, names, model, *weights, *inputs))
        with choose_display() as display:
            options |= {"multiview": multiview, "needs_classes": bool(confusion or confusion_file), "labels": labels}
            result = evaluate(model, weights, after_batch=display.after_batch, **options)
            display.evaluated(result)
        if result.tally:
            for rank, accuracy in result.tally.accuracies.items():
                click.echo(f"Top-{rank} accuracy{f' over {result.views} views' * multiview}: {accuracy:.2%}")
            if confusion:
                click.echo(confusions.confusion_text(result.tally, names))
            if confusion_file:
                write(result.tally)
