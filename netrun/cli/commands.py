"""Each command imports what it needs when it runs, so that --help is quick."""

import contextlib
import shlex
from pathlib import Path

import click

from netrun import TEST, TRAIN, __version__
from netrun.cli import flags
from netrun.cli.flags import flag, one_of

EFFECT = click.Choice(["stop", "snapshot", "none"])


@click.group(context_settings={"help_option_names": ["--help", "-help", "-h"], "max_content_width": 120})
@click.version_option(__version__, "--version", "-version")
def netrun() -> None:
    """Train and test networks written in Caffe's prototxt."""


@netrun.command()
@click.argument("solver_file", metavar="[SOLVER]", required=False)
@flag("solver", metavar="FILE", help="The solver's prototxt.")
@flag("snapshot", metavar="FILE", help="A solverstate to resume from.")
@flags.weights
@flags.level
@flags.stage
@flag("sigint_effect", type=EFFECT, default="stop", show_default=True, help="What Ctrl-C does.")
@flag("sighup_effect", type=EFFECT, default="snapshot", show_default=True, help="What SIGHUP does.")
@flags.device
def train(
    solver_file: str | None,
    solver: str | None,
    snapshot: str | None,
    weights: list[str],
    level: int | None,
    stages: list[str],
    sigint_effect: str,
    sighup_effect: str,
    gpu: int | None,
) -> None:
    """Train a net, resume its training, or fine-tune it. Stopping always leaves a snapshot."""
    from netrun.cli.display import choose_display
    from netrun.workflows.train import prepare, signals

    with choose_display() as display:
        prepared = prepare(one_of("solver", solver_file, solver), snapshot, weights, level, stages, gpu)
        display.follow(prepared)
        with signals(prepared, sigint_effect, sighup_effect):
            prepared.solve()


@netrun.command()
@click.argument("model_file", metavar="[MODEL]", required=False)
@click.argument("weights_files", metavar="[WEIGHTS]...", nargs=-1)
@flags.model
@flags.weights
@flag("iterations", type=click.IntRange(1), help="Batches to score. Default: exactly one pass over the data.")
@flag("allow_unfilled", is_flag=True, help="Score the net even if some layers get no weights.")
@flags.level
@flags.stage
@flags.device
def test(
    model_file: str | None,
    weights_files: list[str],
    model: str | None,
    weights: list[str],
    iterations: int | None,
    allow_unfilled: bool,
    level: int | None,
    stages: list[str],
    gpu: int | None,
) -> None:
    """Score trained weights on the data of a net's TEST phase."""
    from netrun.cli.display import choose_display
    from netrun.workflows.evaluate import evaluate

    model, weights = one_of("model", model_file, model), one_of("weights", weights_files, weights)
    with choose_display() as display:
        display.evaluated(evaluate(model, weights, iterations, level or 0, stages, allow_unfilled, display.after_batch))


@netrun.command()
@click.argument("model_file", metavar="[MODEL]", required=False)
@flags.model
@flags.weights
@flag("iterations", type=click.IntRange(1), default=50, show_default=True, help="Passes to average over.")
@flag("phase", type=click.Choice(["TRAIN", "TEST"], case_sensitive=False), default="TRAIN", show_default=True)
@flags.level
@flags.stage
@flags.device
def time(
    model_file: str | None,
    model: str | None,
    weights: list[str],
    iterations: int,
    phase: str,
    level: int | None,
    stages: list[str],
    gpu: int | None,
) -> None:
    """Time each layer's forward and backward pass."""
    from netrun.cli.display import choose_display
    from netrun.workflows.timing import time_net

    model = one_of("model", model_file, model)
    with choose_display() as display:
        display.timed(time_net(model, iterations, TRAIN if phase == "TRAIN" else TEST, level or 0, stages, weights))


@netrun.command("device_query")
@flag("gpu", "numbers", metavar="NUMBERS", default="all", help="GPUs, separated by commas. Default: all.")
def device_query(numbers: str) -> None:
    """List the GPUs, or say which of the driver, CuPy and cuDNN is missing."""
    from netrun.backends.cuda import driver, options

    for number in flags.gpu_numbers(numbers):
        description = driver.describe(number)
        optional = ", ".join(sorted(options.Notes(description).options())) or "none"
        for name, value in {"Device id": number, **description, "Optimisations": optional}.items():
            click.echo(f"{name}: {value}")


@netrun.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(file_okay=False, path_type=Path), default="netrun-demo")
@flag("data", type=click.Path(exists=True, file_okay=False, path_type=Path), help="A folder of MNIST-format files.")
@flags.threads
@click.pass_context
def demo(context: click.Context, folder: Path, data: Path | None) -> None:
    """Write a small Caffe project into DIR (default: netrun-demo), then train and test it.

    Unless --data is given, it uses a sample of Zalando Research's Fashion-MNIST.
    """
    from netrun.workflows import demo as project

    folder = project.write_project(folder, data)
    weights = f"{project.PREFIX}_iter_{project.ITERATIONS}.caffemodel"
    steps = [(train, [project.SOLVER]), (test, [project.NET, weights])]
    with contextlib.chdir(folder):
        for command, arguments in steps:
            if command is test and not Path(weights).exists():  # the training was stopped
                break
            command.invoke(command.make_context(command.name, list(arguments), context))
    click.echo(f"\nTo repeat this:\n  cd {shlex.quote(str(folder.resolve()))}")
    for command, arguments in steps:
        click.echo(f"  netrun {command.name} {shlex.join(arguments)}")
