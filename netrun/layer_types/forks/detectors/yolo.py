"""YOLOv3's last layer, which turns the predictions of its grids into a list of detections."""

import numpy as np

from netrun.errors import require, shape_text
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.base import ANY
from netrun.layer_types.forks.detectors.output import write_detections
from netrun.layer_types.on_host.host import Blobs, HostLayer


def _sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


class Yolov3DetectionOutput(HostLayer):
    """Decodes num_box boxes in each cell of each bottom, and suppresses overlapping ones, whatever their classes.

    `mask` picks each bottom's anchors from the pairs in `biases`, and anchors_scale is its cells' size in pixels.
    The top is as DetectionOutput's, with classes from 1, in the order of image and falling score.
    """

    bottoms = (1, ANY)
    options = ("yolov3_detection_output_param",)
    gives_boxes = True

    def setup(self) -> None:
        p, grids = self.param, len(self.definition.bottom)
        require(p.num_classes and p.num_box, "num_classes and num_box must be at least 1")
        require(p.mask_group_num == grids, f"mask_group_num must be the number of bottoms, {grids}")
        scales, each = p.anchors_scale[:grids], len(p.mask) // grids
        require(len(scales) == grids and all(scales), "give an anchors_scale above 0 for each bottom")
        require(each >= p.num_box, f"give {p.num_box} values of mask for each bottom")
        require(2 * max(p.mask) + 1 < len(p.biases), f"biases has no width and height for the mask {max(p.mask)}")
        self.anchors = [  # for each bottom, widths and heights in cells
            np.array([p.biases[2 * n : 2 * n + 2] for n in p.mask[grid * each :][: p.num_box]], "f") / scale
            for grid, scale in enumerate(scales)
        ]

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        wanted = (*bottom[0].shape[:1], self.param.num_box * (5 + self.param.num_classes))
        for x in bottom:
            fits = len(x.shape) == 4 and tuple(x.shape[:2]) == wanted
            require(fits, f"each bottom must be {shape_text(wanted)} x height x width, not {shape_text(x.shape)}")
        top[0].reshape(1, 1, 1, 7)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        from netrun.backends.cpu.kernels.nms import suppress  # Numba is slow to import

        found = []
        for image in range(bottom[0].shape[0]):
            with np.errstate(all="ignore"):
                rows = np.concatenate(list(map(self._decode, (x.data[image] for x in bottom), self.anchors)))
            rows = rows[np.argsort(-rows[:, 1], kind="stable")]
            kept = suppress(rows[:, 2:], np.zeros(len(rows), int), self.param.nms_threshold)
            found.append(np.insert(rows[kept], 0, image, 1))
        write_detections(top, found)

    def _decode(self, x: Floats, anchors: Floats) -> Floats:
        """Rows of (class, score, left, top, right, bottom). A box's best class would suppress its others."""
        cells, sides = x.reshape(len(anchors), -1, *x.shape[1:]).transpose(2, 3, 0, 1), np.array(x.shape[:0:-1])
        scores = _sigmoid(cells[..., 4]) * _sigmoid(cells[..., 5:].max(3))
        rows, columns, slots = chosen = np.nonzero(scores > self.param.confidence_threshold)
        values = cells[chosen]
        centres = (np.column_stack([columns, rows]) + _sigmoid(values[:, :2])) / sides
        reach = np.exp(values[:, 2:4]) * anchors[slots] / sides / 2
        return np.column_stack([values[:, 5:].argmax(1) + 1, scores[chosen], centres - reach, centres + reach])
