"""Gives a deploy net its weights, without running any code that the model names."""

import logging
import math
from collections.abc import Callable

import numpy as np

from netrun import randomness
from netrun.backends import Backend
from netrun.convert.model import Model, require_convertible
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.weights.named_arrays import Weights, require_filled
from netrun.logs import redirected
from netrun.net import Net
from netrun.net.definition.outline import Outline, Outlined
from netrun.net.runtime.parameters import Parameter

Objection = Callable[[Outlined], str | None]


def load_model(
    definition: NetDefinition, fill: Callable[[Net], None], objection: Objection = lambda layer: None
) -> Model:
    """Names every layer that cannot be converted before it reads any weights."""
    problems = []
    with redirected(logging.NullHandler()):  # the net itself will say the same
        layers = Outline(definition).layers
    for outlined in layers:
        layer, place = outlined.wired.layer, outlined.wired.place
        if outlined.problem:
            problems.append(str(outlined.problem))
        elif layer.type == "Python":
            problems.append(f"{place}: a Python layer is a program, and converting a model runs none of its code")
        elif reason := objection(outlined):
            problems.append(f"{place}: {reason}")
    require_convertible(problems)
    return Model(Net(definition, schema.TEST, fill, keep=(), seed=0, backend=Backend()))


def filling(read: Callable[[], Weights], source: str, allow_unfilled: bool = False) -> Callable[[Net], None]:
    def fill(net: Net) -> None:
        weights = read()
        net.parameters.load(weights, source)
        require_filled(net.parameters.unfilled(), list(net.params), weights, source, allow_unfilled)

    return fill


def fill_at_random(net: Net) -> None:
    """Unlike most nets' own fillers, these keep every layer's values finite and alive."""
    for parameter in net.parameters.owned:
        random = np.random.default_rng(randomness.derive(0, parameter.owner.label, parameter.slot))
        centre, spread = _range(parameter)
        values = parameter.values.read()
        random.random(dtype=np.float32, out=values)
        values *= 2 * spread
        values += centre - spread
        parameter.filled = True


def _range(parameter: Parameter) -> tuple[float, float]:
    shape, layer = parameter.value.shape, parameter.owner.layer
    if math.prod(shape) > max(shape, default=1) or (len(shape) > 1 and hasattr(layer.param, "num_output")):
        return 0, math.sqrt(4 / math.prod(shape[1:]))
    factor = not parameter.learned if parameter.slot else parameter.learned  # a scale or a variance, not a shift
    return (0.8, 0.4) if factor else (0, 0.2)
