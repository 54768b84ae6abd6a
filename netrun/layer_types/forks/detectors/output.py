"""SSD's last layer, which turns predictions for its default boxes into a list of detections."""

import math

import numpy as np

from netrun.errors import require
from netrun.formats import schema
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.forks.detectors.priors import count_priors
from netrun.layer_types.on_host.host import Blobs, HostLayer
from netrun.logs import log
from netrun.plan.ops.objectives.boxes import BoxCode


def write_detections(top: Blobs, found: list[Floats]) -> None:
    """Fills the top with each image's rows or, if none has any, with a row of its index and then -1."""
    rows = np.concatenate([np.empty((0, 7)), *found])
    if not len(rows):
        rows = np.column_stack([np.arange(len(found)), np.full((len(found), 6), -1)])
    top[0].reshape(1, 1, *rows.shape)
    top[0].data[...] = rows


class DetectionOutput(HostLayer):
    """Moves the priors (the third bottom) by the first, scores them by the second, and suppresses overlapping ones.

    The top is 1 x 1 x n x 7, with rows of (image, class, score, left, top, right, bottom) in the order of image,
    class and falling score. If nothing is found, each image has a row of its index and then -1.
    `clip` keeps boxes inside the image. With a second top, which counts each image's boxes, the layout is TensorRT's:
    samples x 1 x keep_top_k x 7, with clipped boxes by falling score, and then rows of the image's index, -1 and zeros.
    """

    bottoms, tops = (3, 3), (1, 2)
    options = ("detection_output_param", "transform_param")  # SSD reads the second only to draw its results
    gives_boxes = True

    def setup(self) -> None:
        p, nms = self.param, self.param.nms_param
        require(p.num_classes, "num_classes is missing or zero")
        require(nms.nms_threshold >= 0, "nms_threshold cannot be negative")
        require(0 < nms.eta <= 1, "eta must be above 0 and at most 1")
        self.code = BoxCode(schema.enum_name(p, "code_type"))
        self.threshold = p.confidence_threshold if p.HasField("confidence_threshold") else -math.inf
        # The most that each class may offer, and that each image may keep.
        self.top_k = nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else None
        self.keep_top_k = p.keep_top_k if p.keep_top_k >= 0 else None
        require(len(self.definition.top) == 1 or self.keep_top_k, "a second top needs a keep_top_k above 0")
        if p.save_output_param.output_directory or p.visualize:
            log.info("The layer %r neither saves nor shows its detections; they are in its top", self.name)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        offsets, scores, priors = (blob.shape for blob in bottom)
        count_priors(self.param, offsets, scores, priors)
        top[0].reshape(*((offsets[0], 1, self.keep_top_k) if top[1:] else (1, 1, 1)), 7)
        for counts in top[1:]:
            counts.reshape(offsets[0], 1, 1, 1)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        offsets, scores, priors = (blob.data for blob in bottom)
        priors = priors[0].reshape(2, -1, 4)
        with np.errstate(all="ignore"):
            found = [self.detect(index, offsets[index], scores[index].ravel(), priors) for index in range(len(scores))]
        if top[1:]:
            top[0].data[...], top[1].data.flat = 0, list(map(len, found))
            for image, (rows, table) in enumerate(zip(found, top[0].data[:, 0], strict=True)):
                rows[:, 3:] = rows[:, 3:].clip(0, 1)
                table[:, :2] = image, -1
                table[: len(rows)] = rows[np.argsort(-rows[:, 2], kind="stable")]
            return
        write_detections(top, found)

    def boxes(self, offsets: Floats, corners: Floats, variances: Floats) -> Floats:
        """The priors' corners, moved by the offsets."""
        boxes = self.code.decode(np, offsets if self.param.variance_encoded_in_target else offsets * variances, corners)
        return boxes.clip(0, 1) if self.param.clip else boxes

    def detect(self, image: int, offsets: Floats, scores: Floats, priors: Floats) -> Floats:
        """One image's rows."""
        from netrun.backends.cpu.kernels.nms import suppress  # Numba is slow to import

        p, nms = self.param, self.param.nms_param
        passing = scores > self.threshold
        if 0 <= p.background_label_id < p.num_classes:
            passing[p.background_label_id :: p.num_classes] = False
        if self.top_k and np.count_nonzero(passing) > self.top_k * p.num_classes:  # selecting is quicker than sorting
            table = scores.reshape(-1, p.num_classes)
            by_class = np.negative(table.T, order="C")
            passing &= ~(table < -np.partition(by_class, self.top_k - 1)[:, self.top_k - 1]).ravel()
        ranked = np.flatnonzero(passing)
        ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
        places, classes = np.divmod(ranked, p.num_classes)
        own = offsets.reshape(-1, 4).take(places if p.share_location else ranked, 0)
        boxes = self.boxes(own, *priors.take(places, 1))
        kept = suppress(boxes, classes, nms.nms_threshold, nms.eta, self.top_k, self.keep_top_k)
        kept = kept[np.argsort(classes[kept], kind="stable")]
        return np.column_stack([np.full(len(kept), image), classes[kept], scores[ranked[kept]], boxes[kept]])
