"""Runs a Caffe net beside its counterpart in another format, and compares them layer by layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from netrun.convert.model import Arrays, Model, Shapes, Step, Top
from netrun.errors import NetrunError, shape_text
from netrun.formats.blobs import Floats
from netrun.layer_types.recurrent import Recurrent
from netrun.plan import ops

TOLERANCE = 1e-4  # of a blob's largest value
FLOOR = 1e-7  # a difference below this is none


class MismatchError(NetrunError):
    """A conversion does not compute what its source does."""


@dataclass(frozen=True)
class Agreement:
    difference: float  # the largest in any output
    share: float  # of that output's largest value
    output: str

    def __str__(self) -> str:
        text = (
            f"the largest difference is {self.difference:.2g} in {self.output!r}, {self.share:.2g} of its largest value"
        )
        if self.share > TOLERANCE and self.difference > FLOOR:
            text += "; every layer agrees when given the same bottoms, so the net itself magnifies rounding errors"
        return text


def worst(agreements: Iterable[Agreement]) -> Agreement:
    return max(agreements, key=lambda agreement: agreement.share)


def _difference(want: Floats, got: Floats) -> tuple[float, float]:
    """And its share of the largest value. Values that are not finite must be the same in both."""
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


def compare(model: Model, inputs: Arrays, seen: Mapping[Top, Floats]) -> Agreement:
    """`seen` is what the counterpart gave for the model's outputs, and for as many other tops as it has.

    Where they drift apart, each layer is judged again on the counterpart's own bottoms. That tells a wrong layer from
    rounding errors that a steep Softmax, an ArgMax or a threshold has magnified.
    """
    differences, outputs, overflow = {}, set(model.outputs.values()), None
    for top, want in model.run(inputs):
        if not np.isfinite(want).all():
            overflow = overflow or model.layers[top[0]].place
            if top in outputs and not np.isfinite(want).any():
                raise MismatchError(f"{overflow}: its values are not finite, so no conversion can be checked")
        if top in seen:
            differences[top] = _difference(want, seen[top])
    if not all(_agrees(*pair) for pair in differences.values()):
        for top, want in model.run(inputs, seen):
            if top in seen and not _agrees(*(pair := _difference(want, seen[top]))):
                wired, got = model.layers[top[0]], seen[top]
                what = f"differs by {pair[0]:.3g}, which is {pair[1]:.2g} of its largest value"
                if want.shape != got.shape:
                    what = f"is {shape_text(want.shape)} in Caffe's form but {shape_text(got.shape)} in the other"
                raise MismatchError(
                    f"{wired.place} is the first that differs: {wired.tops[top[1]]!r} {what}; nothing was written"
                )
    return worst(Agreement(*differences.get(top, (0, 0)), name) for name, top in model.outputs.items())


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
        if step.layer.type != "Input":
            origins = {name: origin for name, origin in origins.items() if name not in step.wired.tops}
            origins.update(dict.fromkeys(step.wired.tops, source) if source else {})
    return inputs


def _suited(step: Step, slot: int, values: Floats, random: np.random.Generator) -> Floats:
    kind, shape, bottom = step.layer.type, values.shape, step.bottoms[slot]
    for node in step.nodes:
        if isinstance(node.op, ops.Gather) and node.inputs[1] is bottom:
            return np.floor(random.uniform(0, node.inputs[0].shape[0], shape))
        if isinstance(node.op, ops.Unpool) and node.inputs[2] is bottom:
            return np.floor(random.uniform(0, node.inputs[0].shape[1], shape))
        if isinstance(node.op, ops.RegionBins) and slot == 1 and values.size % 5 == 0:
            corners = np.sort(random.uniform(0, min(node.op.sides) / node.op.scale, (values.size // 5, 2, 2)), 1)
            return np.pad(corners.reshape(-1, 4), [(0, 0), (1, 0)]).reshape(shape)
        if isinstance(node.op, ops.Log | ops.Power | ops.ExpectedPool) and node.inputs[0] is bottom:
            return np.abs(values) + 0.1
    if (isinstance(step.layer, Recurrent) and slot == 1) or (kind, slot) == ("LSTMUnit", 2):
        return np.floor(random.uniform(0.75, 1.75, shape))
    return values
