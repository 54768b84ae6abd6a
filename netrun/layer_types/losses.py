"""Layers that compare scores with labels."""

import math

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.layer_types.base import Builder, LayerType, axis_of
from netrun.plan import ops
from netrun.plan.graph import Value


def _class_axis(scores: Value, labels: Value, axis: int) -> int:
    axis = axis_of(scores, axis)
    classes = scores.shape[axis]
    require(
        classes and labels.size * classes == scores.size,
        f"scores of {shape_text(scores.shape)}, with the classes along axis {axis}, need "
        f"{scores.size // max(classes, 1)} labels, but the labels are {shape_text(labels.shape)}",
    )
    return axis


class SoftmaxWithLoss(LayerType):
    """The mean of -log(softmax(scores)[label]), as loss_param normalises it. A second top is the softmax."""

    bottoms, tops = (2, 2), (1, 2)
    options = ("loss_param", "softmax_param")
    is_loss = True

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        p, axis = self.param, _class_axis(scores, labels, self.definition.softmax_param.axis)
        mode = schema.enum_name(p, "normalization")
        if p.HasField("normalize") and not p.HasField("normalization"):
            mode = "VALID" if p.normalize else "BATCH_SIZE"
        divisor = {"FULL": labels.size, "VALID": None, "BATCH_SIZE": math.prod(scores.shape[:axis]), "NONE": 1}[mode]
        probabilities, loss = net.apply(ops.Softmax(axis), scores), Value(())
        op = ops.LogLoss(axis, schema.optional(p, "ignore_label"), divisor)
        net.emit(op, [scores, probabilities, labels], loss, Value((2,)), Value(()))
        return [loss, probabilities]


class Accuracy(LayerType):
    """The share of labels that are among the top_k scores. A second top has that share for each class."""

    bottoms, tops = (2, 2), (1, 2)
    options = ("accuracy_param",)

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        p, axis = self.param, _class_axis(scores, labels, self.param.axis)
        classes = scores.shape[axis]
        require(1 <= p.top_k <= classes, f"top_k must be from 1 to the number of classes ({classes}), not {p.top_k}")
        accuracy, by_class = Value(()), Value((classes,))
        op = ops.Accuracy(axis, schema.optional(p, "ignore_label"), p.top_k)
        net.emit(op, [scores, labels], accuracy, Value((2,)), by_class)
        return [accuracy, by_class]
