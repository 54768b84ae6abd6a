"""The layers of the forks that read text in images: an LSTM, and CTC's loss, decoder and scores."""

import math

import numpy as np

from netrun.errors import require, shape_text
from netrun.formats.schema import Message
from netrun.layer_types.base import Builder, LayerType, Role, require_axes, reshaped
from netrun.layer_types.losses import Judge, Loss
from netrun.layer_types.recurrent import LSTM
from netrun.plan import ops
from netrun.plan.graph import Shape, Value


class Lstm(LSTM):
    """An LSTM whose blobs are W, U and b. It starts from zeros, unless a second bottom serves as cont.

    A bottom of three axes is steps x streams x values. Any other has batch_size rows for each step.
    The gates' gradients are limited to clipping_threshold.
    """

    bottoms, tops = (1, 2), (1, 1)
    options = ("lstm_param",)

    def step_axes(self, shape: Shape) -> int:
        """How many of a bottom's axes count its steps and streams."""
        return 2 if len(shape) == 3 and not self.param.HasField("batch_size") else 1

    def emit(self, net: Builder, x: Value, cont: Value | None = None) -> list[Value]:  # type: ignore[override]
        p, units, axes = self.param, self.param.num_output, self.step_axes(x.shape)
        rows, streams = math.prod(x.shape[:axes]), x.shape[1] if axes == 2 else p.batch_size
        require(units, "num_output is missing or zero")
        require(x.shape and x.size and streams and rows % streams == 0, f"{shape_text(x.shape)} has no whole steps")
        require(not cont or cont.size == rows, f"the second bottom must have {rows} values, one for each row")
        of_x, of_h = (net.parameter((4 * units, n), p.weight_filler) for n in (math.prod(x.shape[axes:]), units))
        inputs = net.apply(ops.Linear(axes), x, of_x, net.parameter((4 * units,), p.bias_filler))
        step = self.stepper(net, streams, units)

        def clipping_step(gates: Value, flag: Value, state: list[Value]) -> list[Value]:
            return step(net.apply(ops.LimitGradient(p.clipping_threshold), gates), flag, state)

        first = None if cont else [net.apply(ops.Fill(0.0, streams * units), shape=(streams, units))] * 2
        cont = cont or net.apply(ops.Fill(1.0, rows), shape=(rows,))
        chosen = clipping_step if p.clipping_threshold > 0 else step
        y, _ = self.unroll(net, chosen, reshaped(net, inputs, (rows, 4 * units)), cont, of_h, streams, first)
        return [reshaped(net, y, (*x.shape[:axes], units))]


class ContinuationIndicator(LayerType):
    """A recurrent layer's cont, time_step x batch_size: zeros at the first step, and then ones."""

    bottoms = (0, 0)
    options = ("continuation_indicator_param",)

    def emit(self, net: Builder) -> Value:
        shape = self.param.time_step, self.param.batch_size
        require(all(shape), "time_step and batch_size must be at least 1")
        return net.constant(np.broadcast_to(np.arange(shape[0], dtype="f").clip(0, 1)[:, None], shape))


def _blank(scores: Value, index: int, labels: Value | None) -> int:
    """The blank's class, once the shapes are checked. A negative index stands for the last."""
    require_axes(scores, 3)
    _, samples, classes = scores.shape
    require(
        scores.size and index < classes, f"the blank, {index}, is not among the classes of {shape_text(scores.shape)}"
    )
    if labels:
        fits = labels.size and labels.shape[:1] == (samples,)
        require(fits, f"{samples} samples need a row of labels each, but the labels are {shape_text(labels.shape)}")
    return index if index >= 0 else classes - 1


class WarpCTCLoss(Loss):
    """The mean CTC loss of scores (steps x samples x classes) for rows of labels, padded with blank_index or -1.

    As in the forks, the gradient is that of the sum over the samples.
    """

    options = ("ctc_loss_param",)

    def target_shape(self, predictions: Shape) -> Shape:
        return *predictions[1:2], 1

    def emit(self, net: Builder, scores: Value, labels: Value) -> Value:
        p, loss = self.param, Value(())
        scores = reshaped(net, scores, scores.shape[:3]) if scores.shape[3:] == (1,) else scores
        blank = _blank(scores, p.blank_index or p.blank_label, labels)
        for name, size in ("time_step", scores.shape[0]), ("alphabet_size", scores.shape[2]):
            require(getattr(p, name) in (0, size), f"{name} is {getattr(p, name)}, but the scores have {size}")
        probabilities = net.apply(ops.Softmax(2), scores)
        net.emit(ops.CTCLoss(2, -1, blank), [scores, probabilities, labels], loss, Value((2,)), scores.like())
        return loss


class CtcLoss(WarpCTCLoss):
    """Another name for WarpCTCLoss, whose blank is blank_label."""


class CTCGreedyDecoder(LayerType):
    """Each step's best class, less repeats and blanks, as samples x steps x 1 x 1 padded with -1.

    With labels as a second bottom, the top instead has two accuracies: by edit distance, and by whole texts.
    """

    bottoms = (1, 2)
    options = ("ctc_decoder_param",)

    @classmethod
    def role_in(cls, definition: Message) -> Role:
        return Role.SCORE if len(definition.bottom) == 2 else Role.COMPUTE

    def emit(self, net: Builder, scores: Value, labels: Value | None = None) -> Value:
        blank = _blank(scores, self.param.blank_index, labels)
        texts = net.apply(ops.BestPath(blank, self.param.ctc_merge_repeated), scores)
        if labels:
            return net.apply(ops.TextAccuracy(blank), texts, labels, shape=(1, 2, 1, 1))
        return reshaped(net, texts, (*texts.shape, 1, 1))


class LabelsequenceAccuracy(Judge):
    """The share of samples whose scores (samples x steps x classes) decode, as in CTC, to just their labels."""

    options = ("labelsequence_accuracy_param",)

    def emit(self, net: Builder, scores: Value, labels: Value) -> Value:
        require_axes(scores, 3)
        scores = net.apply(ops.Transpose((1, 0, 2)), scores)
        blank = _blank(scores, self.param.blank_label, labels)
        accuracies = net.apply(ops.TextAccuracy(blank), net.apply(ops.BestPath(blank), scores), labels)
        return reshaped(net, net.apply(ops.Slice(0, 1, 2), accuracies), ())
