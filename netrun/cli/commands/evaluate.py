"""The command that scores trained weights: `netrun test`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, image_flags, shape_flag
from netrun.cli.options.flags import flag, one_of
from netrun.cli.output.progress import shown_progress
from netrun.errors import require
from netrun.logs import log

if TYPE_CHECKING:
    from netrun.workflows.evaluate import Evaluation

AP_VERSIONS = click.Choice(["MaxIntegral", "11point", "Integral"], case_sensitive=False)


@netrun.command()
@click.argument("model_file", metavar="[MODEL]", required=False)
@click.argument("weights_files", metavar="[WEIGHTS]... [FOLDER]", nargs=-1)
@flags.model
@flags.weights
@flag("iterations", type=click.IntRange(1), help="Batches to score. Default: exactly one pass over the data.")
@flags.allow_unfilled
@flag("multiview", is_flag=True, help="Let each image's centre, corners and their mirror images vote.")
@flag("confusion", is_flag=True, help="Print which classes are taken for which.")
@flag("confusion_file", metavar="FILE", help="Write the confusion matrix as a .csv, or draw it as a .png or .svg.")
@flag("labels", metavar="FILE", help="The classes' names: one a line, or an SSD label map.")
@flag("ap_version", type=AP_VERSIONS, default="MaxIntegral", show_default=True, help="11point is VOC 2007's.")
@flag("blob", metavar="NAME", help="For a folder: the blob that holds the result, if the net has several.")
@image_flags.preprocessing
@shape_flag.input_shape
@flags.net_layers
@flags.device
def test(
    model_file: str | None,
    weights_files: list[str],
    model: str | None,
    weights: list[str],
    confusion: bool,
    confusion_file: str | None,
    **options: Any,
) -> None:
    """Score trained weights on a FOLDER of images with classes, boxes or masks, or on the net's TEST data."""
    from netrun.workflows.evaluate import confusion as confusions

    given = [path for path in (model_file, *weights_files) if path]
    folder = given.pop() if given and Path(given[-1]).is_dir() else None
    model, weights = one_of("model", given[0] if given else None, model), one_of("weights", given[1:], weights)
    with ExitStack() as stack:
        if confusion_file:
            inputs = filter(None, [model, *weights, options["labels"]])
            write = stack.enter_context(confusions.confusion_file(confusion_file, *inputs))
        options["needs_classes"] = bool(confusion or confusion_file)
        result = _on_folder(model, weights, folder, **options) if folder else _on_own_data(model, weights, **options)
        for rank, accuracy in result.tally.accuracies.items() if result.tally else ():
            click.echo(f"Top-{rank} accuracy{f' over {result.views} views' * options['multiview']}: {accuracy:.2%}")
        if result.quality and (not result.tally or result.tally.by_pixel):
            click.echo(f"{result.quality}\n{result.quality.table()}")
        if result.tally and confusion:
            click.echo(confusions.confusion_text(result.tally, result.names))
        if result.tally and confusion_file:
            write(result.tally, result.names)


def _on_own_data(
    model: str, weights: list[str], overrides: Any, input_shapes: Any, blob: str | None, **options: Any
) -> "Evaluation":
    from netrun.cli.output.display import choose_display
    from netrun.workflows.evaluate import evaluate
    from netrun.workflows.image_files import require_no_preprocessing

    require_no_preprocessing((), overrides, input_shapes)
    require(not blob, "--blob is for a folder of images; give one")
    with choose_display() as display:
        result = evaluate(model, weights, after_batch=display.after_batch, **options)
        display.evaluated(result)
    return result


def _on_folder(
    model: str, weights: list[str], folder: str, iterations: int | None, multiview: bool, **options: Any
) -> "Evaluation":
    from netrun.workflows.evaluate.examples import evaluate_folder

    require(not (iterations or multiview), "--iterations and --multiview are for a net's own data, not for a folder")
    with shown_progress("images") as progress:
        result = evaluate_folder(model, weights, folder, progress=progress, **options)
    log.info("Scored %s", result.scored)
    return result
