"""Flags that several commands take. Each can be spelt with one dash, as in Caffe, or two."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from netrun.errors import NetrunError

BACKEND = click.Choice(["lmdb", "leveldb"])


class Program(click.Command):
    """Reads flags as Caffe's programs do: a switch is -name, -noname or -name=false, and glog's flags are accepted."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spellings: dict[str, str] = {}
        for name in (option.name for option in self.params if option.type is click.BOOL):
            for dashes in "-", "--":
                spellings |= {f"{dashes}{name}": f"--{name}=true", f"{dashes}no{name}": f"--{name}=false"}
        logging = re.compile(r"--?((also|color)?logtostderr(=.*)?|(minloglevel|log_dir|v)=.*)")
        return super().parse_args(ctx, [spellings.get(word, word) for word in args if not logging.fullmatch(word)])


def note_backend(backend: str) -> None:
    from netrun.logs import log

    if backend != "lmdb":
        log.warning("Writing an LMDB, not a LevelDB; netrun reads it whatever a Data layer's `backend` says")


def flag(name: str, *aliases: str, **settings: Any) -> Callable[[Any], Any]:
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}", f"-{name}"])
    return click.option(*spellings, *aliases, **settings)


def _split(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [item for value in values for item in value.split(",") if item]


def gpu_numbers(text: str) -> list[int]:
    if text != "all":
        return [click.INT(number) for number in text.split(",")]
    from netrun.backends.cuda import driver

    return list(range(driver.gpu_count()))


def _use_gpu(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    if not value:
        return None
    from netrun.backends import use_gpu

    numbers = gpu_numbers(value)
    if len(numbers) > 1:
        raise NetrunError(f"--gpu {value} names {len(numbers)} GPUs, but only `netrun train` runs on several")
    use_gpu(numbers[0])
    return numbers[0]


def _use_precision(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value:
        from netrun.backends import set_precision

        set_precision(value)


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
gpu = flag("gpu", callback=_use_gpu, metavar="NUMBER", help="Run on this GPU.")
precision_flag = functools.partial(
    flag,
    "precision",
    type=click.Choice(["float32", "tf32", "bfloat16"]),
    help="On a GPU. Default: tf32 for training, else float32.",
)
threads_flag = functools.partial(
    flag, "threads", type=click.IntRange(1, 1024), help="On the CPU. Default: every core allowed."
)
precision = precision_flag(callback=_use_precision, expose_value=False)
threads = threads_flag(callback=_use_threads, expose_value=False)


def device(command: Any) -> Any:
    """The flags that say where and how a net runs."""
    return gpu(precision(threads(command)))
