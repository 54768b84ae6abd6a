"""Layers that compare predictions with labels or targets."""

import functools
import math
from collections.abc import Callable

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.files import resolve
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats, read_blob
from netrun.layer_types.base import Builder, Context, LayerType, Role, axis_of, describe_layer, reshaped, type_of
from netrun.logs import log
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


def checked_class_axis(scores: Value, labels: Value, axis: int) -> int:
    axis = axis_of(scores, axis)
    classes = scores.shape[axis]
    require(
        classes and labels.size * classes == scores.size,
        f"scores of {shape_text(scores.shape)}, with the classes along axis {axis}, need "
        f"{scores.size // max(classes, 1)} labels, but the labels are {shape_text(labels.shape)}",
    )
    return axis


class Judge(LayerType, abstract=True):
    """A layer that compares predictions, its first bottom, with targets, its last."""

    bottoms = (2, 2)
    role = Role.SCORE
    scores_classes = False  # the first bottom has a score for each class, and the second has labels
    label_per_sample = False  # the last bottom has one value for each sample

    @property
    def class_axis(self) -> int | None:
        """The axis of the first bottom that has the classes. None if no one axis has."""
        return None

    @property
    def ignore_label(self) -> int | None:
        """The label that it leaves out, if any."""
        return schema.optional(self.definition.loss_param, "ignore_label") if "loss_param" in self.options else None

    def head(self) -> Message | None:
        """The type and options of the layer that takes its place in a deploy net, if any does."""
        return None

    def detector(self, new_name: Callable[[str], str]) -> list[Message]:
        """The layers that take its place where a head is not enough, joined to its bottoms. The last gives boxes."""
        return []

    def target_shape(self, predictions: Shape) -> Shape:
        """A shape that suits its last bottom."""
        if self.class_axis is None:
            return predictions[:1] if self.label_per_sample else predictions
        axis = self.class_axis % len(predictions)
        return *predictions[:axis], 1, *predictions[axis + 1 :]


def judge_of(definition: Message) -> Judge:
    """The facts of a Judge for a layer of any type. One that is no Judge, such as a Python loss, has the defaults."""
    layer = describe_layer(definition, Context()) if issubclass(type_of(definition), Judge) else None
    return layer if isinstance(layer, Judge) else Judge(definition, Context())


class Loss(Judge, abstract=True):
    """A judge whose first top is minimised by training."""

    role = Role.LOSS

    def divisor(self, predictions: int, batch: int, default: str = "VALID") -> float | None:
        """What loss_param says to divide by; None for the number of labels that are not ignored."""
        p = self.definition.loss_param
        mode = {None: default, True: "VALID", False: "BATCH_SIZE"}[schema.optional(p, "normalize")]
        mode = schema.enum_name(p, "normalization") if p.HasField("normalization") else mode
        fixed = max(p.pre_fixed_normalizer, 1)
        return {"FULL": predictions, "VALID": None, "BATCH_SIZE": batch, "PRE_FIXED": fixed, "NONE": 1}[mode]

    def paired(self, net: Builder, x: Value, other: Value) -> Value:
        """The second bottom in the shape of the first."""
        require(
            x.shape and x.shape[:1] == other.shape[:1] and x.size == other.size,
            f"the bottoms differ in samples or values: {shape_text(x.shape)} and {shape_text(other.shape)}",
        )
        return reshaped(net, other, x.shape)

    def rows(self, net: Builder, scores: Value, labels: Value) -> Value:
        """The scores as a row for each label."""
        require(
            scores.size and scores.shape[:1] == (labels.size,),
            f"scores of {shape_text(scores.shape)} need a label for each sample",
        )
        return reshaped(net, scores, (labels.size, scores.size // labels.size))


def total_over(net: Builder, x: Value, factor: Value | None, divisor: float) -> Value:
    """The sum of x, or of x * factor, divided."""
    return net.apply(ops.Reduce(tuple(range(len(x.shape))), coefficient=1 / max(divisor, 1)), x, factor)


class SoftmaxLoss(Loss, abstract=True):
    """A loss that starts with a softmax along the `axis` of its options."""

    tops = (1, 2)
    scores_classes = True

    @property
    def class_axis(self) -> int:
        return self.param.axis

    def head(self) -> Message:
        options = {"axis": self.class_axis} if self.param.HasField("axis") else None
        return schema.LayerParameter(type="Softmax", softmax_param=options)


class SoftmaxWithLoss(SoftmaxLoss):
    """The mean of -log(softmax(scores)[label]), as loss_param normalises it. A second top is the softmax.

    With weight_by_label_freqs, each term is multiplied by its class's class_weighting. A label_smooth_factor is the
    share of the target that the other classes get.
    """

    options = ("softmax_param", "loss_param")

    def setup(self) -> None:
        require(0 <= self.param.label_smooth_factor < 1, "label_smooth_factor must be at least 0 and less than 1")
        p = self.definition.loss_param
        self.weights = tuple(p.class_weighting) if p.weight_by_label_freqs else ()

    def open(self) -> None:
        if self.definition.loss_param.class_weighting and not self.weights:
            log.warning("%r ignores its class_weighting, as weight_by_label_freqs is not true", self.name)

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        axis = checked_class_axis(scores, labels, self.param.axis)
        classes, divisor = scores.shape[axis], self.divisor(labels.size, math.prod(scores.shape[:axis]))
        require(
            len(self.weights) == classes or not self.definition.loss_param.weight_by_label_freqs,
            f"expected a class_weighting for each of {classes} classes, but got {len(self.weights)}",
        )
        probabilities, loss = net.apply(ops.Softmax(axis), scores), Value(())
        smoothing = self.param.label_smooth_factor if classes > 1 else 0
        op = ops.LogLoss(axis, self.ignore_label, divisor, weights=self.weights, smoothing=smoothing)
        net.emit(op, [scores, probabilities, labels], loss, Value((2,)), Value(()))
        return [loss, probabilities]


class InfogainLoss(SoftmaxLoss):
    """The mean of -H[label] . log(softmax(scores)). H is a third bottom, or is read from `source`."""

    bottoms = (2, 3)
    options = ("infogain_loss_param", "loss_param")

    def setup(self) -> None:
        given = len(self.definition.bottom) == 3 or self.param.source
        require(given, "give the matrix as a third bottom, or in a source file")

    @functools.cached_property
    def matrix(self) -> Floats:
        return read_blob(resolve(self.param.source, self.context.path), "blob (.binaryproto)")

    def emit(self, net: Builder, scores: Value, labels: Value, matrix: Value | None = None) -> list[Value]:
        axis, matrix = checked_class_axis(scores, labels, self.param.axis), matrix or net.constant(self.matrix)
        classes = scores.shape[axis]
        require(matrix.size == classes**2, f"the matrix is {shape_text(matrix.shape)}, but there are {classes} classes")
        probabilities, loss = net.apply(ops.Softmax(axis), scores), Value(())
        op = ops.InfogainLoss(axis, self.ignore_label, self.divisor(labels.size, math.prod(scores.shape[:axis])))
        net.emit(op, [scores, probabilities, matrix, labels], loss, Value((2,)))
        return [loss, probabilities]


class MultinomialLogisticLoss(Loss):
    """The mean of -log(probabilities[label])"""

    scores_classes = label_per_sample = True

    def emit(self, net: Builder, probabilities: Value, labels: Value) -> Value:
        loss = Value(())
        net.emit(ops.MultinomialLoss(1, None), [self.rows(net, probabilities, labels), labels], loss, Value((2,)))
        return loss


class HingeLoss(Loss):
    """The mean over samples of the sum of max(0, 1 - score) for the label and max(0, 1 + score) for the other classes.

    With the norm L2, those are squared.
    """

    options = ("hinge_loss_param",)
    scores_classes = label_per_sample = True

    def emit(self, net: Builder, scores: Value, labels: Value) -> Value:
        rows = self.rows(net, scores, labels)
        signed = rows.like()
        net.emit(ops.NegateLabelled(1, None), [rows, labels], signed, Value((2,)))
        margins = net.apply(ops.ReLU(0.0), net.apply(ops.Power(1, 1, 1), signed))
        return total_over(net, margins, margins if schema.enum_name(self.param, "norm") == "L2" else None, labels.size)


class EuclideanLoss(Loss):
    """The mean over samples of half the squared distance between the bottoms."""

    def emit(self, net: Builder, x: Value, targets: Value) -> Value:
        difference = net.apply(ops.Sum((1.0, -1.0)), x, self.paired(net, x, targets))
        return total_over(net, difference, difference, 2 * x.shape[0])


class SigmoidCrossEntropyLoss(Loss):
    """The sum of -t * log(sigmoid(x)) - (1 - t) * log(1 - sigmoid(x)), by default over the batch size."""

    options = ("loss_param",)

    def head(self) -> Message:
        return schema.LayerParameter(type="Sigmoid")

    def emit(self, net: Builder, x: Value, targets: Value) -> Value:
        targets = self.paired(net, x, targets)
        op = ops.SigmoidCrossEntropy(self.ignore_label, self.divisor(x.size, x.shape[0], "BATCH_SIZE"))
        return net.apply(op, x, targets, shape=())


class ContrastiveLoss(Loss):
    """Half the mean of d**2 for pairs marked as similar, and of max(margin - d, 0)**2 for others; d is the distance."""

    bottoms = (3, 3)
    options = ("contrastive_loss_param",)
    label_per_sample = True

    def emit(self, net: Builder, first: Value, second: Value, similar: Value) -> Value:
        difference = self.rows(net, net.apply(ops.Sum((1.0, -1.0)), first, self.paired(net, first, second)), similar)
        squares = net.apply(ops.Reduce((1,)), difference, difference)
        losses = net.apply(ops.Contrastive(self.param.margin, self.param.legacy_version), squares, similar)
        return total_over(net, losses, None, 2 * similar.size)


class Accuracy(Judge):
    """The share of labels that are among the top_k scores. A second top has that share for each class."""

    tops = (1, 2)
    options = ("accuracy_param",)
    scores_classes = True

    @property
    def class_axis(self) -> int:
        return self.param.axis

    @property
    def ignore_label(self) -> int | None:
        return schema.optional(self.param, "ignore_label")

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        p, axis = self.param, checked_class_axis(scores, labels, self.param.axis)
        classes = scores.shape[axis]
        require(1 <= p.top_k <= classes, f"top_k must be from 1 to the number of classes ({classes}), not {p.top_k}")
        accuracy, by_class = Value(()), Value((classes,))
        op = ops.Accuracy(axis, self.ignore_label, p.top_k)
        net.emit(op, [scores, labels], accuracy, Value((2,)), by_class)
        return [accuracy, by_class]
