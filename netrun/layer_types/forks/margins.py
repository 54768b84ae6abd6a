"""The face forks' layers that lower the right class's score, so that training makes it win by a margin."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder, LayerType, axis_of, reshaped
from netrun.layer_types.linear import unit_rows
from netrun.plan import ops
from netrun.plan.graph import Value


class Margin(LayerType, abstract=True):
    """A layer that changes each sample's score for its label, which is in the second bottom."""

    bottoms = (2, 2)

    def own_scores(self, net: Builder, scores: Value, labels: Value) -> tuple[Value, Value]:
        """Each sample's score for its label, and ones in the places of those."""
        require(
            scores.shape[:1] == (labels.size,) and len(scores.shape) > 1 and math.prod(scores.shape[2:]) == 1,
            f"scores of {shape_text(scores.shape)} need a label for each sample",
        )
        places = net.apply(ops.OneHot(1, None), scores, labels)
        return net.apply(ops.Reduce(tuple(range(1, len(scores.shape)))), scores, places), places

    def raised(self, net: Builder, scores: Value, places: Value, gains: Value) -> Value:
        """The scores, with each sample's gain added in its place."""
        return net.apply(ops.Sum((1.0, 1.0)), scores, net.apply(ops.Scale(0), places, gains))


class Annealed(Margin, abstract=True):
    """A margin with a setting that changes as training goes on. The second top shows the setting."""

    tops = (1, 2)

    def setting_at(self, iteration: int) -> float:
        raise NotImplementedError

    def setting(self, net: Builder) -> Value:
        return net.feed((1,)) if self.training else net.constant(self.feed((), ())[0])

    def feed(self, values: Sequence[Value], moment: tuple[int, ...]) -> Sequence[NDArray[Any]]:
        return [np.array([self.setting_at(self.param.iteration + sum(moment))], "f")]


class MarginInnerProduct(Annealed):
    """SphereFace's x W', with rows of length 1, where the label's angle counts 1 to 4 times as `type` says.

    That score is mixed with lambda times the plain one. Lambda is base * (1 + gamma * iteration)**-power, or at
    least lambda_min, and is the second top.
    """

    options = ("margin_inner_product_param",)

    def setup(self) -> None:
        p = self.param
        require(p.num_output, "num_output is missing or zero")
        require(min(p.gamma, p.iteration, p.lambda_min) >= 0, "gamma, iteration and lambda_min cannot be negative")

    def setting_at(self, iteration: int) -> float:
        p = self.param
        return max(p.base * math.pow(1 + p.gamma * (iteration + 1), -p.power), p.lambda_min)

    def emit(self, net: Builder, x: Value, labels: Value) -> list[Value]:
        p, mix = self.param, self.setting(net)
        require(axis_of(x, p.axis) == 1, "the axes from `axis` on must be one sample")
        x = reshaped(net, x, (x.shape[0], math.prod(x.shape[1:])))
        weights = unit_rows(net, net.parameter((p.num_output, x.shape[1]), p.weight_filler), 1e-20, self.training)
        scores = net.apply(ops.Linear(1), x, weights)
        if p.type == p.SINGLE:
            return [scores, mix]
        _, places = self.own_scores(net, scores, labels)
        # As in the fork, the margin sends the weights no gradient.
        own = net.apply(ops.Gather(0, None), net.apply(ops.StopGradient(), weights), reshaped(net, labels, x.shape[:1]))
        angled, plain = net.apply(ops.AngularMargin(p.type + 1), x, own), net.apply(ops.Reduce((1,)), x, own)
        share = net.apply(ops.Power(1, 1, -1), mix)
        gains = net.apply(ops.Scale(0), net.apply(ops.Sum((1.0, -1.0)), angled, plain), share)
        return [self.raised(net, scores, places, gains), mix]


class LabelSpecificAdd(Annealed):
    """AM-Softmax's margin: in training, adds `bias` to the label's score wherever the sum is above 0.

    With bias_base, the bias is bias_base + (1 + bias_gamma * iteration)**bias_power - 1, from bias_min to bias_max.
    """

    options = ("label_specific_add_param",)

    def setting_at(self, iteration: int) -> float:
        p = self.param
        grown = p.bias_base + math.pow(max(1 + p.bias_gamma * iteration, 1e-9), p.bias_power) - 1
        return min(max(grown, p.bias_min), p.bias_max) if p.HasField("bias_base") else p.bias

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        bias = self.setting(net)
        if not self.training:
            return [net.apply(ops.Copy(), scores), bias]
        own, places = self.own_scores(net, scores, labels)
        positive = net.apply(ops.Threshold(0), net.apply(ops.Scale(0), own, None, bias))
        return [self.raised(net, scores, places, net.apply(ops.Scale(0), positive, bias)), bias]


class CosinAddm(Margin):
    """ArcFace's margin: the label's score, a cosine, becomes cos(angle + m) or, past pi, falls by m * sin(m)."""

    options = ("cosin_add_m_param",)

    def emit(self, net: Builder, scores: Value, labels: Value) -> Value:
        m, (cosine, places) = self.param.m, self.own_scores(net, scores, labels)
        squared_sine = net.apply(ops.Power(-1, 1, 1), net.apply(ops.Product(), cosine, cosine))
        sine = net.apply(ops.Power(1, 0, 0.5), net.apply(ops.Clip(1e-12, 1), squared_sine))
        turn, fall = net.apply(ops.Sum((math.cos(m) - 1, -math.sin(m))), cosine, sine), m * math.sin(m)
        within = net.apply(ops.Threshold(-math.cos(m)), cosine)
        gains = net.apply(ops.Product(), within, net.apply(ops.Power(1, fall, 1), turn))
        return self.raised(net, scores, places, net.apply(ops.Power(1, -fall, 1), gains))
