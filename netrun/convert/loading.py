"""Gives a deploy net its weights, without running any code that the model names."""

import math
from collections.abc import Callable

import numpy as np

from netrun import randomness
from netrun.backends.host_memory import require_memory
from netrun.convert.model import Model, require_convertible
from netrun.errors import located
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.weights.blobs import Floats
from netrun.formats.weights.named_arrays import Weights, require_filled
from netrun.logs import log
from netrun.net.definition.declared_parameters import DeclaredParameter, StoredBlobs
from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.wiring import NetChoice

Objection = Callable[[GraphLayer], str | None]
Fill = Callable[[NetGraph], dict[DeclaredParameter, Floats]]  # gives an array for each of the graph's parameters


def load_model(definition: NetDefinition, fill: Fill, objection: Objection = lambda layer: None) -> Model:
    """The net with its weights. An error names every layer that cannot be converted, before any weight is read."""
    problems, described = [], NetGraph.of(NetChoice(definition))
    for layer in described.layers:
        place = layer.wired.place
        if layer.problem:
            problems.append(str(layer.problem))
        elif layer.wired.layer.runs_user_code:
            problems.append(f"{place}: a Python layer is a program, and converting a model runs none of its code")
        elif reason := objection(layer):
            problems.append(f"{place}: {reason}")
    require_convertible(problems)
    described.wiring.open()
    for warning in described.wiring.warnings:
        log.warning("%s", warning)
    graph = NetGraph(described.wiring, {}).check()
    weights, blobs = (p.value.size for p in graph.parameters.owned), (n.output.size for n in graph.nodes if n.outputs)
    with located(str(definition.path)):
        require_memory(4 * (sum(weights) + max(blobs, default=0)), "make the inputs or the largest layers smaller")
    return Model(graph, fill(graph))


def filling(read: Callable[[], Weights], source: str, allow_unfilled: bool = False) -> Fill:
    """Takes the weights that `read` gives, else those that the definition holds, else those of the fillers."""

    def fill(graph: NetGraph) -> dict[DeclaredParameter, Floats]:
        parameters, weights, found = graph.parameters, read(), {}
        files: list[tuple[StoredBlobs, str]] = [*parameters.written(), (weights, source)]
        for file in files:
            for name, arrays in parameters.match(*file).items():
                for (p, _), array in zip(parameters.by_layer[name], arrays, strict=False):
                    if array:
                        found[p] = array.values.reshape(p.value.shape)
        require_filled(parameters.unfilled(), list(parameters.by_layer), weights, source, allow_unfilled)
        return {
            p: np.full(p.value.shape, found[p] if p in found else p.first_values(), np.float32)
            for p in parameters.owned
        }

    return fill


def fill_at_random(graph: NetGraph) -> dict[DeclaredParameter, Floats]:
    """Random weights that, unlike most nets' own fillers, keep every layer's values finite and alive."""
    arrays = {}
    for parameter in graph.parameters.owned:
        random = np.random.default_rng(randomness.derive(0, parameter.owner.label, parameter.slot))
        centre, spread = _range(parameter)
        values = arrays[parameter] = random.random(parameter.value.shape, np.float32)
        values *= 2 * spread
        values += centre - spread
    return arrays


def _range(parameter: DeclaredParameter) -> tuple[float, float]:
    shape, layer = parameter.value.shape, parameter.owner.layer
    if math.prod(shape) > max(shape, default=1) or (len(shape) > 1 and hasattr(layer.param, "num_output")):
        return 0, math.sqrt(4 / math.prod(shape[1:]))
    factor = not parameter.learned if parameter.slot else parameter.learned  # a scale or a variance, not a shift
    return (0.8, 0.4) if factor else (0, 0.2)
