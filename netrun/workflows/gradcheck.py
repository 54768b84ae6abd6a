"""Checks each layer's backward pass against finite differences, for `netrun gradcheck`."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from netrun.backends import Backend
from netrun.errors import DataError, FileError, require, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition, read_net
from netrun.formats.files import PathLike
from netrun.layer_types import type_of
from netrun.logs import log
from netrun.net import Net
from netrun.net.definition.input_shapes import InputShapes, batched, data_layers
from netrun.net.definition.synthetic_data import with_synthetic_data
from netrun.net.definition.wiring import NetChoice, Wired
from netrun.net.gradient_check import SAMPLES, TOLERANCE, Finding, check_layer

BATCH_SIZE = 2


@dataclass(frozen=True)
class Checked:
    """A layer, and what was found of each of its blobs."""

    wired: Wired
    findings: list[Finding]

    @property
    def faults(self) -> list[str]:
        return [f"{finding.blob}: {finding.fault}" for finding in self.findings if finding.fault]


def gradcheck(
    model: PathLike,
    weights: Sequence[PathLike] = (),
    layers: Collection[str] = (),
    *,
    level: int = 0,
    stages: Sequence[str] = (),
    batch_size: int = BATCH_SIZE,
    synthetic: bool = False,
    input_shapes: InputShapes | None = None,
    samples: int = SAMPLES,
    tolerance: float = TOLERANCE,
    after_layer: Callable[[Checked], None] = lambda checked: None,
) -> list[Checked]:
    """Check each layer of the TRAIN phase, or those named, at the values that one forward pass brings to it."""
    choice = NetChoice(read_net(model), schema.TRAIN, level, stages)
    indices, specs = choice.indices(), choice.specs()
    for name in layers:
        names = [spec.name for spec in specs]
        require(name in names, f"{model} has no layer {name!r} in its TRAIN phase{suggestion(name, names)}")
    for spec in data_layers(specs):
        if part := batched(spec):
            part.batch_size = batch_size
    made_up = synthetic or bool(input_shapes) or any(type_of(spec).filled_by_caller for spec in specs)
    net = _build(choice, made_up, input_shapes)
    net.copy_from(*weights)
    _enliven(net)
    results: list[Checked] = []

    def check(number: int) -> None:
        wired, wanted = net.wiring.layers[number], _wanted(net, number)
        parameters = net.parameters.of(wired)
        if wanted is None or not (any(wanted) or parameters) or (layers and wired.layer.name not in layers):
            return
        bottoms = {name: net.blobs[name].values.read() for name in wired.bottoms}
        values = [blob.data for _, blob in parameters]
        found = check_layer(
            choice.definition, indices[number], schema.TRAIN, bottoms, wanted, values, samples, tolerance
        )
        results.append(Checked(wired, list(found)))
        after_layer(results[-1])

    net.executor.forward_hooks.before.append(check)
    net.forward()
    for name in set(layers).difference(checked.wired.layer.name for checked in results):
        require(False, f"training takes no gradient through the layer {name!r}; force_backward: true would")
    require(results, f"{model}: no layer has a gradient to check")
    return results


def _build(choice: NetChoice, made_up: bool, input_shapes: InputShapes | None) -> Net:
    def build(definition: NetDefinition) -> Net:
        definition = replace(definition, message=copy.deepcopy(definition.message))
        for spec in definition.message.layer:
            if (kind := type_of(spec)).writes_files:  # a check writes none
                spec.type = "Silence"
                for name in kind.options:
                    spec.ClearField(name)
        return Net(definition, choice.phase, None, choice.level, choice.stages, seed=0, backend=Backend(np.float64))

    if not made_up:
        try:
            return build(choice.definition)
        except (FileError, DataError) as error:
            log.warning("Using made-up data, as the net's own cannot be read: %s", error)
    return build(with_synthetic_data(choice, input_shapes))


def _enliven(net: Net) -> None:
    """Weights that are all alike, as zeros and ones are, would hide mistakes."""
    generator = np.random.default_rng(0)
    for parameter in net.parameters.owned:
        values = parameter.values.read()
        if parameter.learned and not parameter.filled and np.ptp(values) == 0:
            spread = math.prod(values.shape[1:]) ** -0.5 if values.ndim > 1 else 0.1
            parameter.values.write(values + spread * generator.standard_normal(values.shape))


def _wanted(net: Net, number: int) -> list[bool] | None:
    """Which bottoms of the layer to check, or None if training would not run its backward pass."""
    wired, flow = net.wiring.layers[number], net.executor.flow
    assert flow
    learning = any(parameter.lr_mult for parameter in net.parameters.owned)
    if not (wired.tops and wired.bottoms) or (learning and net.executor.has_loss and not flow.runs[number]):
        return None
    if learning and not net.wiring.force_backward:
        return flow.down[number]
    # Labels, indices and flags have no derivative.
    return [bool((net.blobs[name].values.read() % 1).any()) for name in wired.bottoms]
