"""The command that lists the ready models, and copies one: `netrun models`."""

from pathlib import Path

import click

from netrun import system
from netrun.cli.group import netrun


@netrun.command()
@click.argument("name", required=False)
@click.argument("folder", metavar="[DIR]", required=False)
def models(name: str | None, folder: str | None) -> None:
    """List the models that are ready to train, or copy one's prototxts into DIR (default: NAME)."""
    from netrun.workflows import models as ready

    if name is None:
        table = click.HelpFormatter(width=120)
        table.write_dl(list(ready.descriptions().items()))
        click.echo(table.getvalue(), nl=False)
        return
    target = Path(folder or name)
    click.echo("Wrote " + ", ".join(map(str, ready.copy_model(name, target))))
    click.echo(ready.data_note(name))
    click.echo(f"Then: netrun train {system.command_line(target / 'solver.prototxt')}")
