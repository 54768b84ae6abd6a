"""The command that draws the curves of training runs: `netrun plot`."""

import click

from netrun.cli.group import netrun
from netrun.cli.options.flags import flag


@netrun.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@flag("output", "-o", default="training.png", show_default=True, metavar="FILE", help="A .png, .svg, .pdf or .jpg.")
@flag("name", "names", multiple=True, metavar="TEXT", help="A run's name in the legend; once for each run.")
@flag("log_loss", is_flag=True, help="Give the loss a logarithmic axis.")
@flag("start", type=click.IntRange(0), default=0, metavar="ITERATION", help="Leave out what came before this.")
def plot(runs: list[str], output: str, names: list[str], log_loss: bool, start: int) -> None:
    """Draw the loss, accuracy and learning rate of training runs.

    A RUN is the PREFIX_metrics.csv beside its snapshots, or a log of Caffe's or netrun's.
    """
    from netrun.workflows.plot import plot

    plot(runs, output, names, log_loss, start)
    click.echo(f"Wrote {output}")
