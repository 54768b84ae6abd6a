"""The geometry of boxes, which are arrays with (left, top, right, bottom) along their last axis."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array

# The columns of a table of true boxes, which has 8. A row whose image is -1 is padding.
IMAGE, CLASS, CORNERS, DIFFICULT = 0, 1, slice(3, 7), 7


def why_no_class(label: float, classes: int) -> str:
    """The end of a message about a true box's label."""
    return "which is the background's" if label in range(classes) else f"but num_classes is {classes}"


def overlaps(xp: Any, first: Array, second: Array) -> Array:
    """The intersection over the union of boxes that broadcast together."""
    sides = xp.minimum(first[..., 2:], second[..., 2:]) - xp.maximum(first[..., :2], second[..., :2])
    shared = xp.maximum(sides[..., 0], 0) * xp.maximum(sides[..., 1], 0)
    one, other = ((box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (first, second))
    return xp.where(shared > 0, shared / xp.where(shared > 0, one + other - shared, 1), 0)


@dataclass(frozen=True)
class BoxCode:
    """A way to give a box as four offsets from a prior: CORNER, CORNER_SIZE or CENTER_SIZE."""

    name: str

    def encode(self, xp: Any, boxes: Array, priors: Array) -> Array:
        if self.name == "CORNER":
            return boxes - priors
        sizes = priors[..., 2:] - priors[..., :2]
        if self.name == "CORNER_SIZE":
            return (boxes - priors) / xp.tile(sizes, 2)
        shift = (boxes[..., :2] + boxes[..., 2:] - priors[..., :2] - priors[..., 2:]) / 2
        return xp.concatenate([shift / sizes, xp.log((boxes[..., 2:] - boxes[..., :2]) / sizes)], -1)

    def decode(self, xp: Any, offsets: Array, priors: Array) -> Array:
        if self.name == "CORNER":
            return priors + offsets
        sizes = priors[..., 2:] - priors[..., :2]
        if self.name == "CORNER_SIZE":
            return priors + offsets * xp.tile(sizes, 2)
        centres = (priors[..., :2] + priors[..., 2:]) / 2 + offsets[..., :2] * sizes
        reach = xp.exp(offsets[..., 2:]) * sizes / 2
        return xp.concatenate([centres - reach, centres + reach], -1)
