"""The first values of parameters."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from netrun.errors import require, shape_text, suggestion
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.plan.graph import Shape


def check_filler(filler: Message, shape: Shape) -> None:
    kind = filler.type
    require(kind in _FILLERS, f"unknown filler type {kind!r}{suggestion(kind, _FILLERS, listing=True)}")
    require(filler.sparse == -1 or (kind == "gaussian" and filler.sparse >= 0), "only a gaussian filler can be sparse")
    require(kind != "uniform" or filler.min <= filler.max, "a uniform filler's min is above its max")
    require(kind != "gaussian" or filler.std >= 0, "a gaussian filler's std is negative")
    square = len(shape) == 4 and shape[2] == shape[3]
    require(kind != "bilinear" or square, f"a bilinear filler needs square filters, not a blob of {shape_text(shape)}")


def fill(filler: Message, shape: Shape, seed: int) -> ArrayLike:
    """Values that broadcast to the shape."""
    return _FILLERS[filler.type](filler, shape, np.random.default_rng(seed))


def _fan(filler: Message, shape: Shape) -> float:
    fan_in, fan_out = (math.prod(shape) / side for side in (*shape, 1, 1)[:2])
    return {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}[
        schema.enum_name(filler, "variance_norm")
    ]


def _between(low: float, high: float, shape: Shape, random: Generator) -> ArrayLike:
    return random.random(shape, np.float32) * (high - low) + low


def _gaussian(filler: Message, shape: Shape, random: Generator) -> ArrayLike:
    values = random.standard_normal(shape, np.float32) * filler.std + filler.mean
    if filler.sparse >= 0:  # the mean number of outputs that an input is connected to
        return values * (random.random(shape, np.float32) < filler.sparse / (*shape, 1)[0])
    return values


def _xavier(filler: Message, shape: Shape, random: Generator) -> ArrayLike:
    bound = math.sqrt(3 / _fan(filler, shape))
    return _between(-bound, bound, shape, random)


def _positive_unitball(filler: Message, shape: Shape, random: Generator) -> ArrayLike:
    values = 1 - random.random(shape, np.float32)
    return values / values.sum(tuple(range(1, len(shape))), keepdims=True)


def _bilinear(filler: Message, shape: Shape, random: Generator) -> ArrayLike:
    side = shape[-1]
    ramp = 1 - abs(np.arange(side) - (side - 1) / 2) / math.ceil(side / 2)
    return np.outer(ramp, ramp)


_FILLERS: dict[str, Callable[[Message, Shape, Generator], ArrayLike]] = {
    "bilinear": _bilinear,
    "constant": lambda filler, shape, random: filler.value,
    "gaussian": _gaussian,
    "msra": lambda filler, shape, random: (
        random.standard_normal(shape, np.float32) * math.sqrt(2 / _fan(filler, shape))
    ),
    "positive_unitball": _positive_unitball,
    "uniform": lambda filler, shape, random: _between(filler.min, filler.max, shape, random),
    "xavier": _xavier,
}
