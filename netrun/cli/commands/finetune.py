"""The command that adapts a trained model to a folder of images: `netrun finetune`."""

from typing import Any

import click

from netrun import system
from netrun.cli.commands.train import train
from netrun.cli.group import netrun
from netrun.cli.options import flags, image_flags, shape_flag
from netrun.cli.options.flags import flag
from netrun.errors import require

WORST_SHOWN = 5


@netrun.command()
@click.argument("files", metavar="NET WEIGHTS FOLDER", nargs=-1, required=True)
@flag("output", "-o", required=True, metavar="DIR", help="The folder to write in.")
@image_flags.preprocessing
@flag("epochs", type=click.IntRange(1), metavar="N", help="Passes through the images. Default: by their number.")
@flag("lr", type=click.FloatRange(0, 1, min_open=True), metavar="RATE", help="AdamW's highest rate. Default: 0.0001.")
@flag("batch_size", type=click.IntRange(1), metavar="N", help="Images in a step, on all ranks together.")
@flag("freeze", metavar="LAYER|none", help="Keep the weights up to this layer as they are.")
@click.option("--mirror/--no-mirror", default=None, help="Whether training images are mirrored at random.")
@flag("ignore_label", type=int, metavar="N", help="The number that masks have for unlabelled pixels.")
@shape_flag.input_shape
@flags.ranks
@click.pass_context
def finetune(
    context: click.Context, /, files: list[str], output: str, overrides: Any, input_shapes: Any, **options: Any
) -> None:
    """Teach a trained classifier, SSD or segmenter the classes in a folder of images.

    NET is a deploy or training net; an .onnx file takes the place of NET and WEIGHTS. FOLDER has a folder for each
    class, or images with boxes or masks. Running it again resumes.
    """
    from netrun.cli.output.progress import shown_progress
    from netrun.parallel.mpi import announced_ranks
    from netrun.workflows.finetune import finish
    from netrun.workflows.finetune.project import SOLVER, write_project
    from netrun.workflows.finetune.recipe import Choices

    require(
        announced_ranks() <= 1, f"start it without an MPI launcher; `netrun train` can then run its {SOLVER} in one"
    )
    devices = {name: options.pop(name) for name in ("gpu", "workers", "precision", "threads")}
    with shown_progress("images") as progress:
        project = write_project(files, output, overrides, Choices(**options), input_shapes, progress)
    words = [str(project.folder / SOLVER), "--keep=1", "--split-batch", *["--resume"] * bool(project.newest_snapshot())]
    with train.make_context("train", ["--solver", *words], context) as training:
        training.params |= devices
        train.invoke(training)
    if not (result := finish(project)):
        click.echo("The training was stopped; the same command goes on from there")
        return
    click.echo(f"\n{result.quality} on the held-out images. The worst classes:")
    click.echo(result.quality.table(result.quality.worst(WORST_SHOWN)))
    model = system.command_line(result.net, result.weights)
    click.echo(f"\nTo use it:\n  netrun predict {model} IMAGE")
    click.echo(f"  netrun convert {model} -o {system.command_line(project.folder / 'model.onnx')}")
