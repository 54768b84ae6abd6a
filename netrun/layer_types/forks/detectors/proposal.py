"""Faster R-CNN's first stage, which proposes regions, and the detections that its second stage makes of them."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DefinitionError, require, shape_text
from netrun.formats import schema
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.on_host.host import Blobs, HostLayer
from netrun.layer_types.on_host.python import STAND_INS
from netrun.plan.ops.objectives.boxes import BoxCode

LAST_PIXEL = np.array([0, 0, 1, 1], np.float32)  # makes edges of a box's corners, which are pixels that it includes


class Proposal(HostLayer):
    """Moves anchors by the second bottom, scores them by the first, and suppresses overlapping ones.

    The third bottom has the image's height, width and scale. The top has rows of (0, left, top, right, bottom) by
    falling score, and a second top has those scores.
    """

    bottoms, tops = (3, 3), (1, 2)
    options = ("proposal_param",)
    proposes_regions = True

    def setup(self) -> None:
        p = self.param
        require(p.feat_stride and p.base_size, "feat_stride and base_size must be above 0")
        require(all(0 < value < math.inf for value in (*p.ratio, *p.scale)), "each ratio and scale must be above 0")
        ratios, scales = np.array(p.ratio or (0.5, 1, 2)), np.array(p.scale or (8, 16, 32))
        widths = np.round(p.base_size / np.sqrt(ratios))
        reach = (np.stack([widths, np.round(widths * ratios)], 1)[:, None] * scales[:, None]).reshape(-1, 2) / 2
        self.anchors = np.hstack([-reach, reach]).astype(np.float32) + p.base_size / 2  # the first pixel's, by edges

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        (scores, offsets, info), count = (blob.shape for blob in bottom), len(self.anchors)
        require(
            len(scores) == 4 and scores[:2] == (1, 2 * count) and offsets == (1, 4 * count, *scores[2:]),
            f"expected one image, with {2 * count} channels of scores and {4 * count} of offsets for its {count} "
            f"anchors, but got {shape_text(scores)} and {shape_text(offsets)}",
        )
        require(math.prod(info) >= 3, f"the third bottom needs a height, width and scale, but is {shape_text(info)}")
        for blob, columns in zip(top, (5, 1), strict=False):
            blob.reshape(self.param.post_nms_topn or 1, columns)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        p, (scores, offsets, info) = self.param, (blob.data for blob in bottom)
        pixels = np.indices(scores.shape[2:], np.float32)[[1, 0, 1, 0]].reshape(4, -1).T
        anchors = (pixels[:, None] * p.feat_stride + self.anchors).reshape(-1, 4)
        boxes = _moved(anchors, offsets[0].transpose(1, 2, 0).reshape(-1, 4), info)
        scores = scores[0, len(self.anchors) :].transpose(1, 2, 0).ravel()
        large = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] + 1 >= p.min_size * info.flat[2]).all(1))
        ranked = large[np.argsort(-scores[large], kind="stable")][: p.pre_nms_topn or None]
        kept = ranked[_suppress(boxes[ranked], np.zeros_like(ranked), p.nms_thresh, p.post_nms_topn or None)]
        for blob, rows in zip(top, (np.pad(boxes[kept], [(0, 0), (1, 0)]), scores[kept, None]), strict=False):
            blob.reshape(*rows.shape)
            blob.data[...] = rows


class PythonProposal(Proposal, abstract=True):
    """Stands in for py-faster-rcnn's Python layer, with that project's default settings for each phase."""

    options = ("python_param",)
    _ENTRY = re.compile(r"""['"]?(feat_stride|scales|ratios)['"]?\s*:\s*(?:!!python/tuple\s*)?(\[[^]]*]|\d+)""")

    def setup(self) -> None:
        text = self.definition.python_param.param_str
        self.param = p = schema.LayerParameter().proposal_param
        if self.training:
            p.pre_nms_topn, p.post_nms_topn = 12000, 2000
        try:
            given = {key: [*map(float, re.findall(r"[^][,\s]+", value))] for key, value in self._ENTRY.findall(text)}
            [p.feat_stride] = map(int, given["feat_stride"])
        except (KeyError, ValueError):
            given = {}
        if not given or self._ENTRY.sub("", text).strip("{}, \t\r\n"):
            raise DefinitionError(
                f"cannot read the param_str {text!r}; netrun's own ProposalLayer takes feat_stride, scales and ratios"
            )
        p.scale[:], p.ratio[:] = given.get("scales", ()), given.get("ratios", ())
        super().setup()


STAND_INS["rpn.proposal_layer", "ProposalLayer"] = PythonProposal


def region_detections(
    regions: NDArray[Any], probabilities: NDArray[Any], offsets: NDArray[Any], info: NDArray[Any]
) -> Floats:
    """The 100 best detections in one image, as rows like DetectionOutput's.

    Each region has a probability for each class, of which the first is the background, and four offsets for each
    class or, as in R-FCN, for the background and for all the rest.
    """
    if not len(regions):
        return np.empty((0, 7), np.float32)
    probabilities, offsets = probabilities.reshape(len(regions), -1), offsets.reshape(len(regions), -1, 4)
    places, classes = np.nonzero(probabilities[:, 1:] > 0)
    order = np.argsort(-probabilities[places, classes + 1], kind="stable")
    places, classes = places[order], classes[order] + 1
    boxes = _moved(regions[places, 1:] + LAST_PIXEL, offsets[places, classes.clip(max=offsets.shape[1] - 1)], info)
    shares = (boxes + LAST_PIXEL) / info.flat[[1, 0, 1, 0]]
    rows = np.column_stack([0 * places, classes, probabilities[places, classes], shares]).astype(np.float32)
    kept = _suppress(boxes, classes, 0.3, 100)
    return rows[kept[np.argsort(classes[kept], kind="stable")]]


def _moved(edges: Floats, offsets: Floats, info: Floats) -> Floats:
    """The corner pixels of boxes that are moved by offsets, and kept inside the image."""
    with np.errstate(all="ignore"):
        boxes = BoxCode("CENTER_SIZE").decode(np, offsets, edges)
    return np.maximum(np.minimum(boxes, info.flat[[1, 0, 1, 0]] - 1), 0)


def _suppress(corners: Floats, classes: NDArray[Any], threshold: float, most: int | None) -> NDArray[np.intp]:
    from netrun.backends.cpu.kernels.nms import suppress  # Numba is slow to import

    scale = 2.0 ** -math.frexp(corners.max(initial=0) + 1)[1]  # a power of two rounds nothing
    return suppress((corners + LAST_PIXEL) * scale, classes, threshold, most_kept=most)
