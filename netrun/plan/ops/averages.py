"""Ops that keep stored values near the means of what passes through a layer."""

from dataclasses import dataclass
from typing import Any

from netrun.plan.graph import Array, Node, Op, Tape, Value
from netrun.plan.ops.elementwise import Sum
from netrun.plan.ops.linear import BroadcastScale
from netrun.plan.ops.objectives.scores import Labelled
from netrun.plan.ops.scatter import add_to_rows


@dataclass(frozen=True)
class AverageMoments(Op):
    """Moves stored moments 1 - decay of the way to a batch's. With `jump`, ones that are all zero go the whole way."""

    decay: float
    jump: bool
    changes_inputs = True

    def compute(self, xp: Any, means: Array, variances: Array, mean: Array, variance: Array) -> Any:
        decay = self.decay * (means.any() | variances.any()) if self.jump else self.decay
        for stored, batch in (means, mean), (variances, variance):
            stored[...] = decay * stored + (1 - decay) * batch.reshape(stored.shape)
        return ()


class CenterLoss(Labelled):
    """Half the mean squared distance of the rows of x from their labels' centres. A third output is the differences."""

    def compute(self, xp: Any, centres: Array, x: Array, labels: Array) -> tuple[Array, Array, Array]:
        classes, valid, fault = self.classes(xp, labels, len(centres))
        differences = (x - centres[classes]) * valid[:, None]
        return (differences**2).sum(dtype="float64") / (2 * len(x)), fault, differences

    def differentiate(self, tape: Tape, node: Node, dy: Value) -> None:
        (centres, x, labels), differences = node.inputs, node.outputs[2]
        scaled = differences.like()
        tape.emit(BroadcastScale((1, 1, x.size)), (differences, dy, None), scaled)
        tape.send(x, Sum((1 / max(x.shape[0], 1),)), scaled)
        tape.send(centres, CenterStep(centres.shape[0]), differences, labels)


@dataclass(frozen=True)
class CenterStep(Op):
    """What stands for a centre's gradient: the sum of its offsets from its n samples, over n + 1. No loss weighs it."""

    classes: int

    def compute(self, xp: Any, differences: Array, labels: Array) -> Array:
        classes = Labelled(0, None).classes(xp, labels, self.classes)[0]
        sums = xp.zeros((self.classes, differences.shape[1]), differences.dtype)
        add_to_rows(xp, sums, classes, differences)
        return -sums / (xp.bincount(classes, minlength=self.classes)[:, None] + 1)
