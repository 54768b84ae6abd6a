"""`netrun test`"""

import click

from netrun.cli import flags
from netrun.cli.flags import flag, one_of
from netrun.cli.group import netrun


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
