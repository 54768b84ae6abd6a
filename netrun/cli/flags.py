"""Flags that several commands take. Each can be spelt with one dash, as in Caffe, or two."""

from collections.abc import Callable
from typing import Any

import click

from netrun.errors import NetrunError


def flag(name: str, *aliases: str, **settings: Any) -> Callable[[Any], Any]:
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}", f"-{name}"])
    return click.option(*spellings, *aliases, **settings)


def _split(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [item for value in values for item in value.split(",") if item]


def _no_gpu(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value:
        raise NetrunError("--gpu needs a GPU backend, which netrun does not have yet")


def _use_threads(context: click.Context, parameter: click.Parameter, value: int | None) -> None:
    if value:
        from netrun.backends import set_threads

        set_threads(value)


def one_of(name: str, positional: Any, flagged: Any) -> Any:
    """What was given either as an argument or by its flag."""
    if positional and flagged:
        raise click.UsageError(f"give the {name} as an argument or with --{name}, not both")
    if not (positional or flagged):
        raise click.UsageError(f"give the {name}, as an argument or with --{name}")
    return positional or flagged


model = flag("model", metavar="FILE", help="The net's prototxt.")
weights = flag("weights", multiple=True, callback=_split, metavar="FILES", help="Caffemodels, separated by commas.")
level = flag("level", type=int, help="The net's level.")
stage = flag("stage", "stages", multiple=True, callback=_split, metavar="NAMES", help="Stages, separated by commas.")
gpu = flag("gpu", callback=_no_gpu, expose_value=False, hidden=True)
threads = flag(
    "threads",
    type=click.IntRange(1, 1024),
    callback=_use_threads,
    expose_value=False,
    help="Default: every core allowed.",
)
