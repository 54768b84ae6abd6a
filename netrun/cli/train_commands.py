"""`netrun train`"""

import click

from netrun.cli import flags
from netrun.cli.flags import flag, one_of
from netrun.cli.group import netrun

EFFECT = click.Choice(["stop", "snapshot", "none"])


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
