"""OpenCV's versions of SSD's and Faster R-CNN's layers. Their tops have fixed sizes, and end in rows of zeros."""

import math
from typing import Any

import numpy as np

from netrun.errors import require, shape_text
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats
from netrun.layer_types import Context
from netrun.layer_types.forks.detectors.output import DetectionOutput
from netrun.layer_types.forks.detectors.priors import PriorBox
from netrun.layer_types.on_host.host import Blobs, HostLayer

_FAR_EDGES = np.array([0, 0, 1, 1], np.float32)  # a box in pixels includes its right and bottom ones


class Priors(PriorBox, abstract=True):
    """A PriorBox whose sizes may be fractional, and which clips unless it is told not to."""

    in_pixels = float

    def setup(self) -> None:
        self.param.clip = self.param.clip or not self.param.HasField("clip")
        super().setup()


class Detections(DetectionOutput, abstract=True):
    """A DetectionOutput with keep_top_k rows for each image. All the detections come first, by image and by score."""

    def setup(self) -> None:
        super().setup()
        require(self.keep_top_k, "keep_top_k must be above 0")
        self.threshold, self.top_k = self.param.confidence_threshold, self.top_k or None

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        offsets, scores, priors = (blob.shape for blob in bottom)
        count, classes = math.prod(priors[2:]) // 4, self.param.num_classes
        each = 4 if self.param.share_location else 4 * classes
        require(
            priors[1:2] in ((2,), (2 - self.param.variance_encoded_in_target,))
            and offsets[:1] == scores[:1]
            and (math.prod(offsets[1:]), math.prod(scores[1:])) == (count * each, count * classes),
            f"expected {each} offsets and {classes} scores for each prior, but the bottoms are "
            + ", ".join(map(shape_text, (offsets, scores, priors))),
        )
        top[0].reshape(1, 1, offsets[0] * self.param.keep_top_k, 7)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        offsets, scores, priors = (blob.read() for blob in bottom)
        top[0].data[0, 0] = self.rows(offsets, scores, priors[0].reshape(len(priors[0]), -1, 4))

    def rows(self, offsets: Floats, scores: Floats, priors: Floats) -> Floats:
        priors, rows = np.broadcast_to(priors, (2, *priors.shape[1:])), []  # variances that are unused may be absent
        with np.errstate(all="ignore"):
            for image in range(len(scores)):
                found = self.detect(image, offsets[image], scores[image].ravel(), priors)
                rows.append(found[np.argsort(-found[:, 2], kind="stable")])
        return np.concatenate([*rows, np.zeros((len(rows) * self.param.keep_top_k - sum(map(len, rows)), 7))])


class PixelDetections(Detections, abstract=True):
    """Detections whose priors and boxes are in pixels, as `normalized_bbox: false` says."""

    last_pixel: Any = None  # if it is given, boxes are clipped to its column and row
    _SPAN = 1024  # about an image's side: overlaps are found quickest between 0 and 1

    def boxes(self, offsets: Floats, corners: Floats, variances: Floats) -> Floats:
        require(not self.param.clip, "boxes in pixels cannot be clipped, as the image's size is not known")
        boxes = super().boxes(offsets, corners + _FAR_EDGES * (self.code.name != "CORNER"), variances)
        boxes = boxes if self.last_pixel is None else boxes.clip(0, np.tile(self.last_pixel, 2))
        return (boxes + _FAR_EDGES) / self._SPAN

    def detect(self, image: int, offsets: Floats, scores: Floats, priors: Floats) -> Floats:
        rows = super().detect(image, offsets, scores, priors)
        rows[:, 3:] = rows[:, 3:] * self._SPAN - _FAR_EDGES
        return rows


class Proposals(HostLayer, abstract=True):
    """A Proposal with post_nms_topn regions, and their scores. Unlike Faster R-CNN's own, it keeps small ones."""

    bottoms, tops = (3, 3), (1, 2)
    options = ("proposal_param",)

    def __init__(self, definition: Message, context: Context) -> None:
        super().__init__(definition, context)
        p, spec = self.param, schema.LayerParameter(bottom=definition.bottom, top=definition.top[:1])
        options = spec.detection_output_param
        options.num_classes, options.background_label_id, options.code_type = 1, -1, "CENTER_SIZE"
        options.variance_encoded_in_target, options.keep_top_k = True, p.post_nms_topn
        options.nms_param.top_k, options.nms_param.nms_threshold = p.pre_nms_topn, p.nms_thresh
        self._detector = PixelDetections(spec, context)

    def setup(self) -> None:
        p = self.param
        require(p.ratio and p.scale and min(*p.ratio, *p.scale) > 0, "give each ratio and scale, above 0")
        self._detector.check()
        widths = np.floor(p.base_size / np.sqrt(p.ratio) + 0.5)
        sizes = np.stack([widths, np.floor(widths * p.ratio + 0.5)], 1)[:, None] * np.array(p.scale)[:, None]
        self._anchors = np.dstack([-sizes, sizes]).reshape(-1, 4) / 2 + p.base_size / 2 - _FAR_EDGES

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        count, sides = len(self._anchors), bottom[0].shape[2:]
        require(
            [blob.shape for blob in bottom[:2]] == [(1, 2 * count, *sides), (1, 4 * count, *sides)] and len(sides) == 2,
            f"{count} anchors need one image, with {2 * count} channels of scores and {4 * count} of offsets",
        )
        require(bottom[2].count >= 2, "the third bottom must start with the image's height and width")
        for blob, columns in zip(top, (5, 1), strict=False):
            blob.reshape(self.param.post_nms_topn, columns)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        scores, offsets = (blob.read().transpose(0, 2, 3, 1) for blob in bottom[:2])
        shifts = np.tile(np.indices(scores.shape[1:3])[::-1].reshape(2, -1).T, 2) * self.param.feat_stride
        priors = (shifts[:, None] + self._anchors).reshape(1, -1, 4).astype(np.float32)
        self._detector.last_pixel = np.trunc(bottom[2].read().ravel()[1::-1]) - 1
        rows = self._detector.rows(offsets, scores[..., len(self._anchors) :], priors)
        for blob, columns in zip(top, ([0, 3, 4, 5, 6], [2]), strict=False):
            blob.data[...] = rows[:, columns]
