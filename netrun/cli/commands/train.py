"""The command that trains a net, on one rank or several: `netrun train`."""

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, shape_flag
from netrun.cli.options.flags import flag, one_of
from netrun.extras import extra

if TYPE_CHECKING:
    from netrun.parallel.run import Rank

EFFECT = click.Choice(["stop", "snapshot", "none"])


@netrun.command()
@click.argument("solver_file", metavar="[SOLVER]", required=False)
@flag("solver", metavar="FILE", help="The solver's prototxt.")
@flag("snapshot", metavar="FILE", help="A solverstate to resume from.")
@flag("resume", is_flag=True, help="Go on from the newest whole snapshot, or start if there is none.")
@flag("keep", type=click.IntRange(1), metavar="N", help="Keep only this run's newest N snapshots.")
@flags.weights
@flags.level_flag()
@flags.stage
@flags.layer_types_flag()
@flag("tensorboard", is_flag=True, help="Also write TensorBoard events, in PREFIX_tensorboard/.")
@flag("sigint_effect", type=EFFECT, default="stop", show_default=True, help="What Ctrl-C does.")
@flag("sighup_effect", type=EFFECT, default="snapshot", show_default=True, help="What SIGHUP does.")
@flags.ranks
@flag("split_batch", is_flag=True, help="Divide batch_size among the ranks. By default each takes that many.")
@shape_flag.synthetic
def train(
    solver_file: str | None,
    solver: str | None,
    sigint_effect: str,
    sighup_effect: str,
    gpu: str | None,
    workers: int | None,
    precision: str | None,
    threads: int | None,
    **options: Any,
) -> None:
    """Train a net, resume its training, or fine-tune it. Stopping always leaves a snapshot.

    For several hosts, start it with an MPI launcher: mpiexec -n N netrun train ...
    """
    from netrun.parallel.run import Devices, on_ranks
    from netrun.parallel.signals import signal_effects

    if options["tensorboard"]:
        extra("tensorboard")  # before any rank starts, or net is built
    # A rank that is killed cannot show the cursor that its progress bar hid. Only a terminal gets this.
    click.get_current_context().call_on_close(lambda: click.echo("\x1b[?25h", nl=False, err=True))
    on_ranks(
        functools.partial(_train, solver_file=one_of("solver", solver_file, solver), **options),
        Devices(flags.gpu_numbers(gpu) if gpu else (), workers, threads, precision),
        signal_effects(sigint_effect, sighup_effect),
    )


def _train(rank: "Rank", tensorboard: bool, layer_types: list[str], **options: Any) -> None:
    from netrun.cli.output.display import choose_display
    from netrun.solver.metrics import Metrics
    from netrun.workflows.train import prepare, signals
    from netrun.workflows.user_layers import load_layer_types

    load_layer_types(layer_types)
    with ExitStack() as stack:
        display = None if rank.team.rank else stack.enter_context(choose_display())
        solver = prepare(rank=rank, **options)
        if display:
            display.follow(solver)
            solver.listeners.append(Metrics(solver, solver.snapshots.prefix, tensorboard))
        with signals(solver, rank.effects):
            solver.solve()
