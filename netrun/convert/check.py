"""Runs a Caffe net beside its counterpart in another format, and compares them layer by layer."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


class Strain(NamedTuple):
    """A kind of input to check on."""

    words: str
    gain: float  # times values from the normal distribution
    tolerance: float


USUAL = Strain("", 1, TOLERANCE)
# These look for gross faults, such as an overflow. Zeros can leave a blob nothing but rounding errors.
STRAINS = Strain(" on large inputs", 100, 1e-2), Strain(" on inputs of zero", 0, 1e30)


class Difference(NamedTuple):
    largest: float
    share: float  # of the blob's largest value

    def within(self, tolerance: float) -> bool:
        return self.share <= tolerance or self.largest <= FLOOR


UNLIKE = Difference(np.inf, np.inf)


@dataclass(frozen=True)
class Agreement:
    difference: float  # the largest in any output
    share: float  # of that output's largest value
    output: str

    @property
    def size(self) -> str:
        return (
            f"the largest difference is {self.difference:.2g} in {self.output!r}, {self.share:.2g} of its largest value"
        )

    def __str__(self) -> str:
        if self.difference == np.inf:
            return (
                f"every layer agrees when given the same bottoms, but rounding errors change what is in {self.output!r}"
            )
        text = self.size
        if self.share > TOLERANCE and self.difference > FLOOR:
            text += "; every layer agrees when given the same bottoms, so the net itself magnifies rounding errors"
        return text


def worst(agreements: Iterable[Agreement]) -> Agreement:
    return max(agreements, key=lambda agreement: agreement.share)


def difference(want: Floats, got: Floats) -> Difference:
    """How far apart two arrays are. Their shapes, and their values that are not finite, must be the same."""
    if want.shape != got.shape:
        return UNLIKE
    if np.array_equal(want, got, equal_nan=True):
        return Difference(0, 0)
    finite = np.isfinite(want)
    if not finite.all():
        if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
            return UNLIKE
        want, got = want[finite], got[finite]
    largest = float(np.nan_to_num(np.abs(want - got).max(), nan=np.inf, posinf=np.inf))
    return Difference(largest, largest / max(float(np.abs(want).max()), FLOOR))


def _sample(values: Floats) -> Floats:
    """Spread evenly. The stride is irrational, so that it falls in step with no row or plane."""
    if values.size <= SAMPLE:
        return values
    return values.take((np.arange(SAMPLE) * (GOLDEN * values.size) % values.size).astype(np.intp))


class Expected:
    """What a model gives: its outputs, and a sample of each other top. It holds no weights.

    The model is the conversion's source, unless it was `imported`.
    """

    def __init__(self, model: Model, inputs: Arrays, strain: Strain = USUAL, imported: bool = False) -> None:
        self.strain, self._imported = strain, imported
        self.inputs, self._outputs = inputs, {top: name for name, top in model.outputs.items()}
        self._tops: dict[Top, tuple[Shape, Floats]] = {}
        overflow = None
        for top, values in model.run(inputs):
            self._tops[top] = values.shape, np.array(self._part(top, values))  # a copy, as it may be a weight
            if strain is USUAL and not (finite := np.isfinite(self._tops[top][1])).all():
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
            top: difference(want, self._part(top, seen[top])) if shape == seen[top].shape else UNLIKE
            for top, (shape, want) in self._tops.items()
            if top in seen or top in self._outputs
        }
        if not all(each.within(self.strain.tolerance) for each in differences.values()):
            self._judge_layers(model(), seen)
        return worst(Agreement(*differences[top], name) for top, name in self._outputs.items())

    def _judge_layers(self, model: Model, seen: Mapping[Top, Floats]) -> None:
        for top, want in model.run(self.inputs, seen):
            wired, got = model.layers[top[0]], seen.get(top, want)
            picks = wired.layer.gives_boxes or wired.layer.proposes_regions  # among scores that a strain makes equal
            if self.strain is not USUAL and (picks or not np.isfinite(got if self._imported else want).all()):
                return
            if not (found := difference(want, got)).within(self.strain.tolerance):
                what = f"differs by {found.largest:.3g}, which is {found.share:.2g} of its largest value"
                if want.shape != got.shape:
                    what = f"is {shape_text(want.shape)} in Caffe's form but {shape_text(got.shape)} in the other"
                first = f"{wired.place} is the first that differs{self.strain.words}"
                raise MismatchError(f"{first}: {wired.tops[top[1]]!r} {what}; nothing was written")


def trials(model: Model, shapes: Sequence[Shapes]) -> list[Expected]:
    """What the model gives for usual inputs of each of these shapes, and under each strain for the first."""
    cases = [*((each, USUAL) for each in shapes), *((shapes[0], strain) for strain in STRAINS)]
    return [Expected(model, sample_inputs(model, each, strain.gain), strain) for each, strain in cases]


def verdict(trials: Sequence[Expected], seen: Iterable[Mapping[Top, Floats]], load: Callable[[], Model]) -> Agreement:
    """How well a counterpart agrees on the usual inputs; an error if a layer differs on any."""
    load = functools.cache(load)
    found = [(trial.strain, trial.compare(each, load)) for trial, each in zip(trials, seen, strict=True)]
    return worst(agreement for strain, agreement in found if strain is USUAL)


def sample_inputs(model: Model | None, shapes: Shapes, gain: float = 1) -> dict[str, Floats]:
    """Random values, of the kind that the model's layers need."""
    random, steps = np.random.default_rng(0), model.steps(shapes) if model else []
    inputs = {name: np.asarray(random.standard_normal(shape, np.float32) * gain) for name, shape in shapes.items()}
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
