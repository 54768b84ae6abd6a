"""The losses that the forks for detection, edges and face recognition add."""

import math

from netrun.errors import require
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder, axis_of
from netrun.layer_types.losses import Loss, SoftmaxLoss, checked_class_axis, total_over
from netrun.plan import ops
from netrun.plan.graph import Value


class L1Loss(Loss):
    """The mean over samples of the sum of abs(x - target)"""

    def emit(self, net: Builder, x: Value, targets: Value) -> Value:
        difference = net.apply(ops.Sum((1.0, -1.0)), x, self.paired(net, x, targets))
        return total_over(net, net.apply(ops.Abs(), difference), None, x.shape[0])


class SmoothL1Loss(Loss):
    """The mean over samples of the sum of outside * f(inside * (x - target)). The weights are optional bottoms.

    f(d) = (sigma * d)**2 / 2 where abs(d) < 1 / sigma**2, else abs(d) - 0.5 / sigma**2. A loss_param sets the divisor.
    A second top has the sums over the channels.
    """

    bottoms, tops = (2, 4), (1, 2)
    options = ("smooth_l1_loss_param", "loss_param")
    normalization = "BATCH_SIZE"  # without a loss_param

    def emit(self, net: Builder, x: Value, *others: Value) -> list[Value]:
        require(self.param.sigma, "sigma cannot be zero")
        targets, inside, outside, *_ = *(self.paired(net, x, other) for other in others), None, None
        steepness, difference = self.param.sigma**2, net.apply(ops.Sum((1.0, -1.0)), x, targets)
        difference = net.apply(ops.Product(), difference, inside) if inside else difference
        near = net.apply(ops.Clip(-1 / steepness, 1 / steepness), difference)
        errors = net.apply(ops.Product(), near, net.apply(ops.Sum((steepness, -steepness / 2)), difference, near))
        places = math.prod(x.shape[:1] + x.shape[2:])
        divisor = self.divisor(
            places, x.shape[0], "VALID" if self.definition.HasField("loss_param") else self.normalization
        )
        tops = [total_over(net, errors, outside, divisor or places)]
        if len(self.definition.top) == 2:
            tops.append(net.apply(ops.Reduce((axis_of(x, 1),), keep=True), errors, outside))
        return tops


class FocalLoss(SoftmaxLoss):
    """The mean of -alpha * (1 - p)**gamma * log(p), where p is softmax(scores)[label]. A second top is the softmax."""

    options = ("focal_loss_param", "loss_param")

    def setup(self) -> None:
        require(
            self.definition.HasField("focal_loss_param"),
            "some forks' FocalLoss takes a sigmoid, and netrun's a softmax; for the latter, give a focal_loss_param",
        )

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        axis = checked_class_axis(scores, labels, self.param.axis)
        probabilities, divisor = (
            net.apply(ops.Softmax(axis), scores),
            self.divisor(labels.size, math.prod(scores.shape[:axis])),
        )
        op = ops.FocalLoss(axis, self.ignore_label, divisor, self.param.alpha, self.param.gamma)
        net.emit(op, [scores, probabilities, labels], loss := Value(()), Value((2,)))
        return [loss, probabilities]


class CenterLoss(Loss):
    """Half the mean squared distance of the samples from their classes' centres, which are learned."""

    options = ("center_loss_param",)
    label_per_sample, learns_by_gradient = True, False

    def emit(self, net: Builder, x: Value, labels: Value) -> Value:
        p, rows, loss = self.param, self.rows(net, x, labels), Value(())
        require(p.num_output, "num_output is missing or zero")
        require(math.prod(x.shape[axis_of(x, p.axis) :]) == rows.shape[1], "the axes from `axis` on must be one sample")
        centres = net.parameter((p.num_output, rows.shape[1]), p.center_filler)
        net.emit(ops.CenterLoss(0, None), [centres, rows, labels], loss, Value((2,)), rows.like())
        return loss


class BalancedSigmoidLoss(Loss):
    """HED's SigmoidCrossEntropyLoss: a sample's targets of 1 are weighted by the share of 0s, and 0s by that of 1s.

    The 0s count negative_weight times, and other targets not at all. The sum is divided by the number of samples.
    """

    options = ("loss_param",)

    def head(self) -> Message:
        return schema.LayerParameter(type="Sigmoid")

    def emit(self, net: Builder, x: Value, targets: Value) -> Value:
        targets, per_sample = self.paired(net, x, targets), ops.Reduce(tuple(range(1, len(x.shape))))
        gaps = (net.apply(ops.Power(1, -target, 2), targets) for target in (1, 0))
        ones, zeros = (net.apply(ops.Threshold(-1e-6), net.apply(ops.Sum((-1.0,)), gap)) for gap in gaps)
        counts = [net.apply(per_sample, places) for places in (zeros, ones)]
        shares = net.apply(ops.Power(1, 1e-6, -1), net.apply(ops.Sum((1.0, 1.0)), *counts))
        parts = [net.apply(ops.Scale(0), places, count) for places, count in zip((ones, zeros), counts, strict=True)]
        weights = net.apply(ops.Scale(0), net.apply(ops.Sum((1.0, self.param.negative_weight)), *parts), shares)
        wrongness = net.apply(ops.Product(), x, net.apply(ops.Sum((1.0, -1.0)), zeros, ones))
        return total_over(net, net.apply(ops.Softplus(), wrongness), weights, x.shape[0])
