"""The commands that stand in for Caffe itself."""

import shlex
from pathlib import Path

import click

from netrun.cli.group import netrun

_PASS_ON = {"ignore_unknown_options": True, "allow_interspersed_args": False, "help_option_names": ["--help"]}


@netrun.command(context_settings=_PASS_ON)
@click.argument("arguments", metavar="[SCRIPT [ARGUMENTS]...]", nargs=-1, type=click.UNPROCESSED)
def python(arguments: list[str]) -> None:
    """Run an unedited script, in which `import caffe` gives netrun. Python's own flags, such as -m, work too."""
    from netrun.workflows.scripts import run_python

    run_python(arguments)


@netrun.command("caffe-root")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def caffe_root(folder: Path) -> None:
    """Write python/caffe and build/tools into DIR, so that it stands in for a built Caffe."""
    from netrun.workflows.caffe_root import write_root

    write_root(folder)
    click.echo(f"To use it:\n  export CAFFE_ROOT={shlex.quote(str(folder.resolve()))}")
    click.echo('  export PYTHONPATH="$CAFFE_ROOT/python${PYTHONPATH:+:$PYTHONPATH}"')
