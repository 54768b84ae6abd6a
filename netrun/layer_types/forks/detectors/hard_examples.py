"""R-FCN's online hard example mining: two losses that also give each region's part, and the layer that chooses."""

import numpy as np

from netrun.errors import require, shape_text
from netrun.layer_types.base import Builder
from netrun.layer_types.forks.losses import SmoothL1Loss
from netrun.layer_types.losses import SoftmaxWithLoss
from netrun.layer_types.on_host.host import Blobs, HostLayer
from netrun.plan.graph import Value
from netrun.plan.ops.objectives.scores import LogLosses


class SoftmaxWithLossOHEM(SoftmaxWithLoss):
    """SoftmaxWithLoss, with each label's loss as a third top."""

    tops = (1, 3)

    def emit(self, net: Builder, scores: Value, labels: Value) -> list[Value]:
        tops = super().emit(net, scores, labels)
        if len(self.definition.top) == 3:
            axis, smoothing = self.class_axis % len(scores.shape), self.param.label_smooth_factor
            op = LogLosses(axis, self.ignore_label, weights=self.weights, smoothing=smoothing)
            net.emit(op, [tops[1], labels], each := Value(self.target_shape(scores.shape)), Value((2,)))
            tops.append(each)
        return tops


class SmoothL1LossOHEM(SmoothL1Loss):
    """SmoothL1Loss, which by default is divided by the samples times the pixels."""

    bottoms = (2, 3)
    normalization = "VALID"


class BoxAnnotatorOHEM(HostLayer):
    """Keeps the labels and weights of each image's roi_per_img regions with the highest losses.

    The bottoms are the regions, their losses, their labels and their offsets' weights. The tops are the last two, with
    ignore_label and zeros for the other regions.
    """

    bottoms, tops = (4, 4), (2, 2)
    options = ("box_annotator_ohem_param",)

    def setup(self) -> None:
        require(self.param.roi_per_img, "roi_per_img is missing or zero")

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        regions, losses, labels, weights = bottom
        require(
            regions.shape[1:2] == (5,)
            and regions.count == 5 * losses.count == 5 * labels.count
            and regions.shape[:1] == weights.shape[:1],
            "expected regions of 5 channels, each with a loss, a label and weights, but got "
            + ", ".join(shape_text(blob.shape) for blob in bottom),
        )
        count, _, *sides = (*regions.shape, 1, 1)[:4]
        top[0].reshape(count, 1, *sides)
        top[1].reshape(count, weights.shape[1], *sides)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        regions, losses, labels, weights = (blob.data for blob in bottom)
        images, kept = regions[:, 0].ravel(), np.zeros(top[0].shape, bool)
        ranked = np.argsort(-losses.ravel(), kind="stable")
        for image in np.unique(images):
            kept.flat[ranked[images[ranked] == image][: self.param.roi_per_img]] = True
        top[0].data[...] = np.where(kept, labels.reshape(kept.shape), self.param.ignore_label)
        top[1].data[...] = np.where(kept, weights.reshape(top[1].shape), 0)
