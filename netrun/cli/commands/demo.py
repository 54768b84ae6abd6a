"""The command that writes a small project, and trains and tests it: `netrun demo`."""

import contextlib
from pathlib import Path

import click

from netrun import system
from netrun.cli.commands.evaluate import test
from netrun.cli.commands.train import train
from netrun.cli.group import netrun
from netrun.cli.options import flags
from netrun.cli.options.flags import flag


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
    click.echo(f"\nTo repeat this:\n  {system.command_line(system.CHANGE_FOLDER, folder.resolve())}")
    for command, arguments in steps:
        click.echo(f"  netrun {command.name} {system.command_line(*arguments)}")
