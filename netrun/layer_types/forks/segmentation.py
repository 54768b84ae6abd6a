"""DeepLab's score of a segmenter."""

from netrun.layer_types.base import Builder
from netrun.layer_types.losses import Judge, checked_class_axis
from netrun.plan.graph import Value
from netrun.plan.ops.objectives.segmentation import PixelScores


class SegAccuracy(Judge):
    """The batch's pixel accuracy, mean recall and mean IoU, as 1 x 1 x 1 x 3.

    A second top counts each class's right, labelled and predicted pixels; a solver reports it as the test's mean IoU.
    """

    tops = (1, 2)
    options = ("seg_accuracy_param",)
    scores_classes = gives_pixel_counts = True

    @property
    def class_axis(self) -> int:
        return 1

    @property
    def ignore_label(self) -> int | None:
        return next(iter(self.param.ignore_label), None)

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        op = PixelScores(checked_class_axis(scores, labels, 1), self.ignore_label, tuple(self.param.ignore_label[1:]))
        means, counts = Value((1, 1, 1, 3)), Value((3, scores.shape[1]))
        net.emit(op, [scores, labels], means, Value((2,)), counts)
        return [means, counts]
