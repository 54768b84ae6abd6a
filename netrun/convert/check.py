"""Runs a Caffe net beside its counterpart in another format, and compares them layer by layer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from netrun.convert.model import Arrays, LayerStep, Model, Shapes, Top
from netrun.errors import NetrunError, shape_text
from netrun.formats.weights.blobs import Floats
from netrun.layer_types import Role
from netrun.layer_types.recurrent import Recurrent
from netrun.plan import ops
from netrun.plan.graph import Shape

TOLERANCE = 1e-4  # of a blob's largest value
FLOOR = 1e-7  # a difference below this is none
SAMPLE = 2**16  # values of an inner blob
GOLDEN = (5**0.5 - 1) / 2


class MismatchError(NetrunError):
    """A conversion does not compute what its source does."""


@dataclass(frozen=True)
class Agreement:
    difference: float  # the largest in any output
    share: float  # of that output's largest value
    output: str

    def __str__(self) -> str:
        if self.difference == np.inf:
            return (
                f"every layer agrees when given the same bottoms, but rounding errors change what is in {self.output!r}"
            )
        text = (
            f"the largest difference is {self.difference:.2g} in {self.output!r}, {self.share:.2g} of its largest value"
        )
        if self.share > TOLERANCE and self.difference > FLOOR:
            text += "; every layer agrees when given the same bottoms, so the net itself magnifies rounding errors"
        return text


def worst(agreements: Iterable[Agreement]) -> Agreement:
    return max(agreements, key=lambda agreement: agreement.share)


def _difference(want: Floats, got: Floats) -> tuple[float, float]:
    """The largest difference, and its share of the largest value. Values that are not finite must be the same."""
    if want.shape != got.shape:
        return np.inf, np.inf
    if np.array_equal(want, got, equal_nan=True):
        return 0, 0
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
            return np.inf, np.inf
        want, got = want[finite], got[finite]
    difference = float(np.nan_to_num(np.abs(want - got).max(), nan=np.inf, posinf=np.inf))
    return difference, difference / max(float(np.abs(want).max()), FLOOR)


def _agrees(difference: float, share: float) -> bool:
    return share <= TOLERANCE or difference <= FLOOR


def _sample(values: Floats) -> Floats:
    """Spread evenly. The stride is irrational, so that it falls in step with no row or plane."""
    if values.size <= SAMPLE:
        return values
    return values.take((np.arange(SAMPLE) * (GOLDEN * values.size) % values.size).astype(np.intp))


class Expected:
    """What a model gives: its outputs, and a sample of each other top. It holds no weights."""

    def __init__(self, model: Model, inputs: Arrays) -> None:
        self.inputs, self._outputs = inputs, {top: name for name, top in model.outputs.items()}
        self._tops: dict[Top, tuple[Shape, Floats]] = {}
        overflow = None
        for top, values in model.run(inputs):
            self._tops[top] = values.shape, np.array(self._part(top, values))  # a copy, as it may be a weight
            if not (finite := np.isfinite(self._tops[top][1])).all():
                overflow = overflow or model.layers[top[0]].place
                if top in self._outputs and not finite.any():
                    raise MismatchError(f"{overflow}: its values are not finite, so no conversion can be checked")

    def _part(self, top: Top, values: Floats) -> Floats:
        return values if top in self._outputs else _sample(values)

    def compare(self, seen: Mapping[Top, Floats], model: Callable[[], Model]) -> Agreement:
        """How well the counterpart agrees; an error if a layer differs.

        `seen` is what the counterpart gave for the outputs, and for as many other tops as it has.

        Where the two drift apart, each layer of the model is judged again, in full, on the counterpart's own bottoms.
        That tells a wrong layer from rounding errors that a steep Softmax, an ArgMax or a threshold has magnified.
        """
        differences = {
            top: _difference(want, self._part(top, seen[top])) if shape == seen[top].shape else (np.inf, np.inf)
            for top, (shape, want) in self._tops.items()
            if top in seen or top in self._outputs
        }
        if not all(_agrees(*pair) for pair in differences.values()):
            _judge_layers(model(), self.inputs, seen)
        return worst(Agreement(*differences.get(top, (0, 0)), name) for top, name in self._outputs.items())


def _judge_layers(model: Model, inputs: Arrays, seen: Mapping[Top, Floats]) -> None:
    for top, want in model.run(inputs, seen):
        if top in seen and not _agrees(*(pair := _difference(want, seen[top]))):
            wired, got = model.layers[top[0]], seen[top]
            what = f"differs by {pair[0]:.3g}, which is {pair[1]:.2g} of its largest value"
            if want.shape != got.shape:
                what = f"is {shape_text(want.shape)} in Caffe's form but {shape_text(got.shape)} in the other"
            raise MismatchError(
                f"{wired.place} is the first that differs: {wired.tops[top[1]]!r} {what}; nothing was written"
            )


def sample_inputs(model: Model, shapes: Shapes) -> dict[str, Floats]:
    """Random values, of the kind that the layers which read them need."""
    random, steps = np.random.default_rng(0), model.steps(shapes)
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    origins = {name: name for name in shapes}  # of the blobs that hold nothing but an input's values
    for step in steps:
        for slot, name in enumerate(step.wired.bottoms):
            if name in origins:
                inputs[origins[name]] = _suited(step, slot, inputs[origins[name]], random).astype(np.float32)
        moves = step.nodes and all(isinstance(node.op, ops.Copy | ops.Slice) for node in step.nodes)
        source = origins.get(step.wired.bottoms[0]) if moves and step.wired.bottoms else None
        if step.layer.role is not Role.INPUT:
            origins = {name: origin for name, origin in origins.items() if name not in step.wired.tops}
            origins.update(dict.fromkeys(step.wired.tops, source) if source else {})
    return inputs


def _suited(step: LayerStep, slot: int, values: Floats, random: np.random.Generator) -> Floats:
    shape, bottom = values.shape, step.bottoms[slot]
    for node in step.nodes:
        if isinstance(node.op, ops.Labelled) and node.inputs[-1] is bottom:
            return np.floor(random.uniform(0, node.inputs[0].shape[node.op.axis], shape))
        if isinstance(node.op, ops.RegionBins) and slot == 1 and values.size % 5 == 0:
            corners = np.sort(random.uniform(0, min(node.op.sides) / node.op.scale, (values.size // 5, 2, 2)), 1)
            return np.pad(corners.reshape(-1, 4), [(0, 0), (1, 0)]).reshape(shape)
        if isinstance(node.op, ops.Log | ops.Power | ops.ExpectedPool) and node.inputs[0] is bottom:
            return np.abs(values) + 0.1
    if step.layer.proposes_regions and slot == 2:  # the image's height, width and scale
        return np.resize([*np.multiply(step.bottoms[0].shape[2:], step.layer.param.feat_stride), 1], shape)
    lone_step = any(isinstance(node.op, ops.LSTMStep) for node in step.nodes) and slot == 2
    if slot == 1 if isinstance(step.layer, Recurrent) else lone_step:  # whether each sequence continues
        return np.floor(random.uniform(0.75, 1.75, shape))
    return values
