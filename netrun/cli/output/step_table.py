"""The table of a plan's steps that `netrun time` prints."""

import sys

from rich.table import Column, Table

from netrun.cli.output.terminal import plain_console
from netrun.workflows.timing import Timing


def print_steps(timing: Timing) -> None:
    figures = (Column(heading, justify="right", no_wrap=True) for heading in ("ms", "speed"))
    table = Table("pass", "layer", "step", *figures, box=None, pad_edge=False)
    for step in timing.steps:
        direction = "backward" if step.backward else "forward"
        table.add_row(direction, timing.layers[step.layer][0], step.what, f"{step.ms:.3f}", step.speed)
    plain_console(stderr=False, width=None if sys.stdout.isatty() else 1000).print(table)
