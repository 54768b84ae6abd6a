"""Compares the gradients of a float64 net with finite differences."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.backends import Backend
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.layer_types import type_of
from netrun.net.net import Net
from netrun.net.runtime.blob import Blob
from netrun.plan.ops.objectives.boltzmann import ContrastiveDivergence

# Times a value's size. The longer ones are for Python layers that round to float32 inside.
STEPS = 1e-6, 1e-4, 1e-2
TOLERANCE, SAMPLES = 1e-3, 10
NEGLIGIBLE = 1e-5  # of a blob's largest gradient


class Slopes(NamedTuple):
    below: float
    above: float

    @property
    def central(self) -> float:
        return (self.below + self.above) / 2


class Probe:
    """The objective is the outputs' product with a random direction. Making a probe runs the backward pass."""

    def __init__(self, net: Net, outputs: Sequence[str], generator: np.random.Generator) -> None:
        self._net, self._outputs = net, outputs
        self._start = self._run()
        self._directions = [generator.standard_normal(values.shape) for values in self._start]
        for name, direction in zip(outputs, self._directions, strict=True):
            net.blobs[name].diff[...] = direction
        net.clear_param_diffs()
        net.backward()

    def repeats(self) -> bool:
        return self._rise() == 0

    def slopes(self, blob: Blob, index: int, step: float) -> Slopes:
        values = blob.data.reshape(-1)
        original, rises = values[index], []
        for sign in -1, 1:
            values[index] = original + sign * step
            rises.append(self._rise() / (sign * step))
        values[index] = original
        return Slopes(*rises)

    def _rise(self) -> float:
        """Subtracting before the sum keeps the values that did not change from adding their rounding errors."""
        triples = zip(self._run(), self._start, self._directions, strict=True)
        with np.errstate(all="ignore"):
            return sum(float(((y - y0) * d).sum()) if y.shape == y0.shape else math.nan for y, y0, d in triples)

    def _run(self) -> list[NDArray[Any]]:
        """Every pass draws the same random numbers, and starts recurrent layers from the same state."""
        self._net.executor.moment = 0, 0
        for program in self._net.executor.programs():
            for state in program.states.values():
                state[...] = 0
        states = random.getstate(), np.random.get_state()
        try:
            results = self._net.forward()
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        return [results[name].copy() for name in self._outputs]


@dataclass(frozen=True)
class Finding:
    """About one blob of a layer. The error is relative."""

    blob: str
    compared: int = 0  # values; those at a kink, where there is no derivative, do not count
    error: float = 0
    fault: str = ""


def check_layer(
    definition: NetDefinition,
    index: int,
    phase: int,
    bottoms: Mapping[str, NDArray[Any]],
    wanted: Sequence[bool],
    weights: Sequence[NDArray[Any]],
    samples: int = SAMPLES,
    tolerance: float = TOLERANCE,
) -> Iterator[Finding]:
    """Layer number `index` on its own, at these values: the bottoms that are `wanted`, and what it learns."""
    spec, generator = definition.message.layer[index], np.random.default_rng(0)
    net = Net(_isolated(definition, index, bottoms, wanted), phase, seed=0, backend=Backend(np.float64))
    inputs, parameters = dict(zip(bottoms, net.inputs, strict=True)), net.parameters.by_layer.get(spec.name, [])
    for name, values in bottoms.items():
        net.blobs[inputs[name]].data[...] = values
    for (_, blob), values in zip(parameters, weights, strict=True):
        blob.data[...] = values
    blobs = {f"bottom {name!r}": net.blobs[inputs[name]] for name in itertools.compress(spec.bottom, wanted)}
    if type_of(spec).learns_by_gradient:
        blobs |= {f"weights {slot}": blob for slot, (parameter, blob) in enumerate(parameters) if parameter.learned}
    elif any(isinstance(n.op, ContrastiveDivergence) for each in net.executor.programs() for n in each.graph.nodes):
        return  # not even what it sends to its bottoms is a derivative
    probe = Probe(net, net.outputs, generator)
    gradients = {name: blob.diff.ravel().copy() for name, blob in blobs.items()}
    if not probe.repeats():
        yield Finding("forward", fault="two passes over the same values differ, or are not finite")
        return
    for name, gradient in gradients.items():
        yield _check_blob(probe, name, blobs[name], gradient, _chosen(gradient, samples, generator), tolerance)


def _isolated(
    definition: NetDefinition, index: int, bottoms: Mapping[str, NDArray[Any]], wanted: Sequence[bool]
) -> NetDefinition:
    """Copies stand on both sides of the layer, so that it can work in place if it does so in its net."""
    net, given = schema.NetParameter(), definition.message.layer[index]
    for number, (name, values) in enumerate(bottoms.items()):
        source = f"(input {number})"
        net.layer.add(name=source, type="Input", top=[source], input_param={"shape": [{"dim": values.shape}]})
        net.layer.add(name=f"{source} copy", type="Split", bottom=[source], top=[name], propagate_down=[True])
    lines = {len(net.layer): definition.lines[index]} if index in definition.lines else {}
    spec = net.layer.add()
    spec.CopyFrom(given)
    for field in "include", "exclude", "param", "loss_weight", "propagate_down":
        spec.ClearField(field)
    spec.top[:] = given.top or ["(loss)"]
    spec.loss_weight.extend([0] * len(spec.top))
    spec.propagate_down.extend(wanted)
    for number, name in enumerate(spec.top):
        end = f"(output {number})"
        net.layer.add(name=end, type="Split", bottom=[name], top=[end], loss_weight=[1])
    return replace(definition, message=net, lines=lines)


def _chosen(gradient: NDArray[Any], samples: int, generator: np.random.Generator) -> list[int]:
    """Half are taken where the gradient is not zero, as most of it may be."""
    live = np.flatnonzero(gradient)
    some = generator.choice(live, min(len(live), samples // 2), replace=False).tolist()
    others = generator.choice(gradient.size, min(gradient.size, samples), replace=False).tolist()
    return list(dict.fromkeys(some + others))[:samples]


def _check_blob(
    probe: Probe, name: str, blob: Blob, gradient: NDArray[Any], indices: Sequence[int], tolerance: float
) -> Finding:
    if not np.isfinite(gradient).all():
        return Finding(name, error=math.inf, fault="the backward pass gives values that are not finite")
    floor = (NEGLIGIBLE * np.abs(gradient).max(initial=0) + 1e-12) / TOLERANCE

    def error(first: float, second: float) -> float:
        return abs(first - second) / max(abs(first), abs(second), floor)

    results = []
    for index in indices:
        estimates = []
        for step in STEPS:
            slopes = probe.slopes(blob, index, step * max(1, abs(blob.data.flat[index])))
            found = error(gradient[index], slopes.central)
            if found <= tolerance or error(*slopes) <= max(found / 10, TOLERANCE):  # else it may be a kink
                estimates.append((found, index, slopes.central))
            if found <= tolerance:
                break
        results += estimates[-1:]
    worst, index, slope = max(results, default=(0, 0, 0))
    if worst <= tolerance:
        return Finding(name, len(results), worst)
    place = list(map(int, np.unravel_index(index, blob.shape)))
    fault = f"at {place}, the backward pass gives {gradient[index]:.6g} and finite differences give {slope:.6g}"
    return Finding(name, len(results), worst, fault)
