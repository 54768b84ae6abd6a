"""Flags that several commands take. Each can be spelt with one dash, as in Caffe, or two."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

import netrun
from netrun.errors import NetrunError
from netrun.logs import log

BACKEND = click.Choice(["lmdb", "leveldb"])
PHASES = {"TRAIN": netrun.TRAIN, "TEST": netrun.TEST}


class CaffeProgram(click.Command):
    """Reads flags as Caffe's programs do: a switch is -name, -noname or -name=false, and glog's flags are accepted."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spellings: dict[str, str] = {}
        for name in (option.name for option in self.params if option.type is click.BOOL):
            for dashes in "-", "--":
                spellings |= {f"{dashes}{name}": f"--{name}=true", f"{dashes}no{name}": f"--{name}=false"}
        logging = re.compile(r"--?((also|color)?logtostderr(=.*)?|(minloglevel|log_dir|v)=.*)")
        return super().parse_args(ctx, [spellings.get(word, word) for word in args if not logging.fullmatch(word)])


def note_backend(backend: str) -> None:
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


def _use_gpu(numbers: str) -> None:
    from netrun.backends import use_gpu

    first, *others = gpu_numbers(numbers)
    if others:
        raise NetrunError(f"--gpu {numbers} names {1 + len(others)} GPUs, but only `netrun train` runs on several")
    use_gpu(first)


def _load_layer_types(paths: tuple[str, ...]) -> None:
    from netrun.workflows import user_layers

    user_layers.load_layer_types(paths)


def _applied(setter: Callable[[Any], object]) -> dict[str, Any]:
    """Returns the settings of a flag whose value goes straight to `setter`, and not to the command."""
    return {"callback": lambda context, parameter, value: value and setter(value), "expose_value": False}


def one_of(name: str, positional: Any, flagged: Any) -> Any:
    """What was given either as an argument or by its flag."""
    if positional and flagged:
        raise click.UsageError(f"give the {name} as an argument or with --{name}, not both")
    if not (positional or flagged):
        raise click.UsageError(f"give the {name}, as an argument or with --{name}")
    return positional or flagged


model = flag("model", metavar="FILE", help="The net's prototxt.")
weights = flag("weights", multiple=True, callback=_split, metavar="FILES", help="Caffemodels, separated by commas.")
allow_unfilled = flag("allow_unfilled", is_flag=True, help="Go on even if some layers get no weights.")
phase_flag = functools.partial(
    flag,
    "phase",
    type=click.Choice(list(PHASES), case_sensitive=False),
    callback=lambda context, parameter, name: PHASES.get(name),
)
layer_types_flag = functools.partial(
    flag,
    "layer_types",
    multiple=True,
    metavar="FILE.py",
    help="Run this file first, for the layer types that it defines.",
)
level_flag = functools.partial(flag, "level", type=int, help="The net's level.")
stage = flag("stage", "stages", multiple=True, callback=_split, metavar="NAMES", help="Stages, separated by commas.")
precision_flag = functools.partial(
    flag,
    "precision",
    type=click.Choice(["float32", "tf32", "bfloat16"]),
    help="Of convolutions and matrix products. Default: tf32 for training on a GPU, else float32.",
)
threads_flag = functools.partial(
    flag, "threads", type=click.IntRange(1, 1024), help="On the CPU. Default: every core allowed."
)
threads = threads_flag(**_applied(lambda count: netrun.set_threads(count)))


def net_layers(command: Any) -> Any:
    """Adds the flags that say which layers a net has, and where the user's own types are."""
    return level_flag(default=0)(stage(layer_types_flag(**_applied(_load_layer_types))(command)))


def ranks(command: Any) -> Any:
    """Adds the flags that say where a training runs. The command gets `gpu`, `workers`, `precision` and `threads`."""
    gpu = flag("gpu", metavar="NUMBERS", help="Run on these GPUs, such as 0 or 0,1, or on all.")
    workers = flag(
        "workers",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Run in N processes on the CPU, each on its own cores.",
    )
    each = threads_flag(help="On the CPU, in each rank. Default: its share of the cores allowed.")
    return gpu(workers(precision_flag()(each(command))))


def device(command: Any) -> Any:
    """Adds the flags that say where and how a net runs."""
    gpu = flag("gpu", metavar="NUMBER", help="Run on this GPU.", **_applied(_use_gpu))
    return gpu(precision_flag(**_applied(lambda name: netrun.set_precision(name)))(threads(command)))
