"""The two steps of SSD's loss that no other loss has: matching priors with true boxes, and choosing which count."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.linear import BroadcastScale
from netrun.plan.ops.objectives.boxes import CLASS, CORNERS, DIFFICULT, IMAGE, BoxCode, overlaps, why_no_class
from netrun.plan.ops.objectives.scores import SMALLEST_PROBABILITY, Labelled

LEAST_OVERLAP = 1e-6  # boxes that overlap no more than this never match
UNUSED = -1  # the label of a prior that counts neither as an object nor as background


@dataclass(frozen=True)
class Decode(Op):
    """The boxes that offsets, samples x priors x 1 x 4, make of the priors, which are 2 x priors x 4."""

    code: BoxCode
    scaled: bool  # whether the offsets count in the priors' variances

    def compute(self, xp: Any, offsets: Array, priors: Array) -> Array:
        return self.code.decode(xp, offsets[:, :, 0] * (priors[1] if self.scaled else 1), priors[0])


@dataclass(frozen=True)
class MatchPriors(Labelled):
    """Gives true boxes to priors, and judges those priors' offsets.

    First the pair of a prior and a true box that overlap most is matched, again and again, until each box has a prior.
    Then each other prior gets the box that it overlaps most, if by `threshold` or more.

    The inputs are the scores, for their shape; the offsets, samples x priors x (1 or classes) x 4; the priors; any
    boxes to match in their place, for each sample; and the true boxes. The outputs are each prior's loss on its
    offsets, the fault, each prior's label, and the slopes of those losses.
    """

    background: int
    threshold: float
    background_overlap: float  # a prior without a match is background below this, and else UNUSED
    code: BoxCode
    smooth: bool  # smooth L1, or else L2
    use_difficult: bool
    # The rest is rare, and has no kernels.
    scaled: bool = True  # as for Decode. If not, the loss scales them, and as in SSD the gradient leaves that out
    all_background: bool = False  # not even an image without boxes has UNUSED priors
    inside_priors: bool = False  # only priors that lie inside the image are used
    inside_corners: bool = False  # only corners that lie inside the image have a loss
    one_class: int | None = None  # the label of every object

    label_bottom = 3

    def complaint(self, label: float, count: int) -> str:
        return f"the label {label:.9g}, {why_no_class(label, count)}"

    def compute(
        self, xp: Any, scores: Array, offsets: Array, priors: Array, boxes: Array | None, truths: Array
    ) -> tuple[Array, Array, Array, Array]:
        classes, present = truths[:, CLASS], truths[:, IMAGE] >= 0
        count = scores.shape[2] if self.one_class is None else xp.inf
        valid = (classes >= 0) & (classes < count) & (classes == xp.floor(classes)) & (classes != self.background)
        first = (present & ~valid).argmax()
        fault = xp.where(present[first] & ~valid[first], xp.stack([first + 1.0, classes[first]]), 0)
        truths = truths[valid & ((truths[:, DIFFICULT] == 0) | self.use_difficult)]

        labels = xp.full(scores.shape[:2], self.background if self.all_background else UNUSED, scores.dtype)
        errors = xp.zeros(offsets.shape, offsets.dtype)
        for image in range(len(scores)):
            own, placed = truths[truths[:, IMAGE] == image], priors[0] if boxes is None else boxes[image]
            if not len(own):
                continue
            inside = (placed >= 0) & (placed <= 1)
            usable = inside.all(1) | (not self.inside_priors)
            table = overlaps(xp, placed[:, None].astype("float32"), own[:, CORNERS].astype("float32"))
            matches = self._matches(xp, table * (usable[:, None] & (table > LEAST_OVERLAP)))
            labels[image, usable & (table.max(1) < self.background_overlap)] = self.background
            at = xp.flatnonzero(matches >= 0)
            own = own[matches[at]]
            labels[image, at] = own[:, CLASS] if self.one_class is None else self.one_class
            slots = labels[image, at].astype(int) if offsets.shape[2] > 1 else 0
            given, wanted = offsets[image, at, slots], self.code.encode(xp, own[:, CORNERS], priors[0, at])
            error = given - wanted / priors[1, at] if self.scaled else (given - wanted) / priors[1, at]
            errors[image, at, slots] = error * inside[at] if self.inside_corners else error
        slopes = xp.clip(errors, -1, 1) if self.smooth else errors
        return (slopes * (errors - slopes / 2)).sum((2, 3)), fault, labels, slopes

    def _matches(self, xp: Any, table: Array) -> Array:
        """Each prior's true box or -1, from the overlaps of priors x true boxes."""
        best = table.max(1)
        matches = xp.where((best >= self.threshold) & (best > 0), table.argmax(1), -1)
        while table.max() > 0:
            prior, box = divmod(int(table.argmax()), table.shape[1])
            matches[prior], table[prior], table[:, box] = box, 0, 0
        return matches

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        slopes = node.outputs[3]
        tape.send(node.inputs[1], BroadcastScale((1, dy.size, slopes.size // dy.size)), slopes, dy, None)


@dataclass(frozen=True)
class MinePriors(Op):
    """Keeps the objects and the background with the highest losses, `ratio` for each object of the image.

    With a `size`, it keeps that many priors of either kind instead, and their offsets' losses count too. With boxes, it
    passes over those that overlap a kept one by more than `nms_threshold`, and all after the first `top_k`.

    The inputs are the probabilities, and MatchPriors' labels and losses, and any boxes. The outputs are the labels,
    with the rest UNUSED, and a 1 for each object kept. If `logistic`, the first input has the scores, and the first
    output a target for each of them.
    """

    background: int
    ratio: float
    # The rest is rare, and has no kernels.
    size: int | None = None
    logistic: bool = False
    nms_threshold: float = 0
    top_k: int | None = None

    def compute(self, xp: Any, given: Array, labels: Array, errors: Array, boxes: Array | None) -> tuple[Array, Array]:
        background, given = labels == self.background, given.astype(float)
        objects = (labels != UNUSED) & ~background
        targets = xp.where(objects, labels, self.background)[..., None] == xp.arange(given.shape[2])
        if self.logistic:
            losses = (xp.logaddexp(given, 0) - given * targets).sum(2)
        else:
            losses = -xp.log(xp.fmax((given * targets).sum(2), SMALLEST_PROBABILITY))
        kept = objects & (self.size is None)
        for image in range(len(labels)):
            if self.size is None:
                offered, wanted = (
                    xp.flatnonzero(background[image]),
                    int(int(objects[image].sum()) * np.float32(self.ratio)),
                )
            else:
                offered, wanted = xp.arange(labels.shape[1]), self.size
            offered = offered[xp.argsort(-(losses[image] + errors[image])[offered], kind="stable")][: self.top_k]
            if boxes is not None:
                offered = self._apart(xp, offered, boxes[image % len(boxes)], wanted)
            kept[image, offered[:wanted]] = True
        kept &= labels != UNUSED
        return xp.where(kept[..., None], targets if self.logistic else labels[..., None], UNUSED), kept & objects

    def _apart(self, xp: Any, offered: Array, boxes: Array, wanted: int) -> Array:
        """The priors on offer, without those that one of the first `wanted` suppresses."""
        done = 0
        while done < min(wanted, len(offered)):
            near = overlaps(xp, boxes[offered[done]], boxes[offered]) > self.nms_threshold
            done += 1
            offered = offered[~near | (xp.arange(len(offered)) < done)]
        return offered


def is_usual(node: Node) -> bool:
    """Whether a MatchPriors or MinePriors has none of the rare settings."""
    op, boxes = node.op, node.inputs[3]
    if isinstance(op, MinePriors):
        return not boxes and op == MinePriors(op.background, op.ratio)
    assert isinstance(op, MatchPriors)
    rare = op.all_background, op.inside_priors, op.inside_corners, op.one_class is not None, not op.scaled, boxes
    return op.code.name == "CENTER_SIZE" and node.inputs[1].shape[2] == 1 and not any(rare)
