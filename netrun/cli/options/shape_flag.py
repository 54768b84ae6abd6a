"""The flags for working on a net without its data: `--input-shape` and `--synthetic`."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from netrun.cli.options.flags import flag

InputShapes = dict[str | int, tuple[int, ...]]


def sides(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[0-9]{1,10}(\s*[,x]\s*[0-9]{1,10})*\s*", text):
        raise click.BadParameter(f"expected whole numbers separated by commas, not {text!r}")
    shape = tuple(map(int, re.split("[,x]", text)))
    if 0 in shape:
        raise click.BadParameter(f"a side cannot be 0, as it is in {text!r}")
    return shape


def _parse(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> InputShapes:
    shapes: InputShapes = {}
    for position, value in enumerate(values):
        blob, _, text = value.rpartition("=")
        if blob in shapes:
            raise click.BadParameter(f"{blob!r} is given two shapes")
        shapes[blob or position] = sides(text)
    return shapes


input_shape = flag(
    "input_shape",
    "input_shapes",
    multiple=True,
    callback=_parse,
    metavar="[BLOB=]N,C,H,W",
    help="Supply or override an input's shape; once for each input.",
)
_synthetic = flag("synthetic", is_flag=True, help="Run on made-up data, in place of the net's data layers.")


def synthetic(command: Callable[..., None]) -> Any:
    """Adds both flags. The command gets `synthetic`: None without that flag, else the input shapes, which may be {}."""

    @functools.wraps(command)
    def merged(*, synthetic: bool, input_shapes: InputShapes, **others: Any) -> None:
        if input_shapes and not synthetic:
            raise click.UsageError("--input-shape needs --synthetic")
        command(synthetic=input_shapes if synthetic else None, **others)

    return _synthetic(input_shape(merged))
