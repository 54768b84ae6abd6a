"""The commands that measure a net's speed and describe the GPUs: `netrun time` and `netrun device_query`."""

from typing import Any

import click

from netrun.cli.group import netrun
from netrun.cli.options import flags, shape_flag
from netrun.cli.options.flags import flag, one_of


@netrun.command()
@click.argument("model_file", metavar="[MODEL]", required=False)
@flags.model
@flags.weights
@flag("iterations", type=click.IntRange(1), default=50, show_default=True, help="Passes to average over.")
@flags.phase_flag(default="TRAIN", show_default=True)
@flags.net_layers
@flags.device
@shape_flag.synthetic
def time(model_file: str | None, model: str | None, **options: Any) -> None:
    """Time each layer, and each step of the plan with its GFLOP/s or GB/s."""
    from netrun.cli.output.display import choose_display
    from netrun.cli.output.step_table import print_steps
    from netrun.workflows.timing import time_net

    model = one_of("model", model_file, model)
    with choose_display() as display:
        timing = time_net(model, **options)
        display.timed(timing)
    print_steps(timing)


@netrun.command("device_query")
@flag("gpu", "numbers", metavar="NUMBERS", default="all", help="GPUs, separated by commas. Default: all.")
@flag("check", is_flag=True, help="Train small nets on each GPU, compare them with the reference, and print a report.")
def device_query(numbers: str, check: bool) -> None:
    """List the GPUs, or say which of the driver, CuPy and cuDNN is missing."""
    from netrun.workflows.gpu_check.report import check_gpus, list_gpus

    (check_gpus if check else list_gpus)(flags.gpu_numbers(numbers), click.echo)
