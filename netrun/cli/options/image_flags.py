"""The flags that say how image files are prepared for a net."""

import functools
import math
from typing import Any

import click

from netrun.cli.options import shape_flag
from netrun.cli.options.flags import flag


def _mean(text: str) -> str | list[float]:
    try:
        return list(map(_number, text.split(",")))
    except click.BadParameter:
        return text


def _number(text: str) -> float:
    try:
        numerator, _, denominator = text.partition("/")
        value = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not math.isfinite(value):
        raise click.BadParameter(f"expected a number, such as 0.017 or 1/255, not {text!r}")
    return value


def _scale(text: str) -> float | list[float]:
    return list(map(_number, text.split(","))) if "," in text else _number(text)


def _size(text: str) -> tuple[int, ...]:
    size = shape_flag.sides(text)
    if len(size) > 2 or max(size) > 2**15:
        raise click.BadParameter(f"expected HEIGHT,WIDTH or the shorter side, of at most 32768, not {text!r}")
    return size


rgb = click.option("--rgb/--bgr", "-rgb", default=None, help="The order of the channels that the net takes.")


def preprocessing(command: Any) -> Any:
    """Adds the four flags, which the command gets together as `overrides`."""

    @flag("mean", type=_mean, metavar="FILE|B,G,R", help="To subtract: a .binaryproto, a .npy, or values.")
    @flag("scale", type=_scale, metavar="FACTOR|B,G,R", help="To multiply by after that, such as 1/255.")
    @flag("resize", type=_size, metavar="H,W|SIDE", help="The size, or shorter side, to crop the centre from.")
    @rgb
    @functools.wraps(command)
    def merged(*, mean: Any, scale: Any, resize: tuple[int, ...] | None, rgb: bool | None, **others: Any) -> None:
        from netrun.workflows.image_files import Overrides

        command(overrides=Overrides(mean, scale, resize, rgb), **others)

    return merged
