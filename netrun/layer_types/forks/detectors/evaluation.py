"""SSD's layer that judges detections, for the solver's mAP."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from netrun.errors import DataError, require, shape_text
from netrun.formats import schema
from netrun.formats.datasets.lists import read_lines
from netrun.formats.files import resolve
from netrun.formats.weights.blobs import Floats
from netrun.layer_types.base import Role
from netrun.layer_types.forks.detectors.average_precision import match_detections
from netrun.layer_types.on_host.host import Blobs, HostLayer
from netrun.plan.ops.objectives.boxes import CLASS, CORNERS, IMAGE, why_no_class


class DetectionEvaluate(HostLayer):
    """Matches DetectionOutput's top with AnnotatedData's boxes, for the mAP.

    The top has rows of (-1, class, true boxes, -1, -1) and then of (image, class, score, hit, miss).
    With a name_size_file, which has a line of "name height width" for each image, overlaps count whole pixels.
    """

    bottoms = (2, 2)
    options = ("detection_evaluate_param",)
    role, gives_verdicts = Role.SCORE, True

    def setup(self) -> None:
        p = self.param
        require(p.num_classes, "num_classes is missing or zero")
        require(p.overlap_threshold > 0, "overlap_threshold must be above 0")
        self.mode = schema.enum_name(p.resize_param, "resize_mode")
        sized = p.resize_param.height and p.resize_param.width
        require(sized or self.mode != "FIT_LARGE_SIZE_AND_PAD", "resize_param needs a height and a width")
        self.classes = [kind for kind in range(p.num_classes) if kind != p.background_label_id]
        self._seen = 0  # images

    def open(self) -> None:
        if not self.param.name_size_file:
            return
        path, sizes = resolve(self.param.name_size_file, self.context.path), []
        for number, line in read_lines(path):
            words = line.split()
            if len(words) < 3 or not all(word.isdecimal() and int(word) for word in words[-2:]):
                raise DataError(f"{path}:{number}: expected an image's name, height and width")
            sizes.append(words[:-3:-1])
        self._sizes = np.array(sizes, np.float32)  # widths and heights

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        for blob, width, source in zip(bottom, (7, 8), ("DetectionOutput", "AnnotatedData"), strict=True):
            require(
                blob.shape[-1:] == (width,), f"expected {source}'s rows of {width}, but got {shape_text(blob.shape)}"
            )
        top[0].reshape(1, 1, len(self.classes) + 1, 5)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        verdicts = self.match(bottom[0].data, bottom[1].data)
        top[0].reshape(1, 1, *verdicts.shape)
        top[0].data[...] = verdicts

    def match(self, found: NDArray[Any], truths: NDArray[Any]) -> Floats:
        """The verdicts on the next batch."""
        p, found, truths = self.param, found.reshape(-1, 7), truths.reshape(-1, 8)
        for label in np.setdiff1d(truths[truths[:, IMAGE] >= 0, CLASS], self.classes)[:1]:
            raise DataError(f"a box has the label {label:g}, {why_no_class(label, p.num_classes)}")
        if p.name_size_file:
            images = int(max(found[:, IMAGE].max(), truths[:, IMAGE].max())) + 1
            found, truths = self._to_pixels(found), self._to_pixels(truths)
            self._seen += images
        return match_detections(found, truths, self.classes, p.overlap_threshold, p.evaluate_difficult_gt)

    def _to_pixels(self, rows: Floats) -> Floats:
        """The rows, with the boxes in the images as they were before resizing, and their last pixels included."""
        resize, boxes, rows = self.param.resize_param, rows[:, CORNERS], rows.copy()
        sizes = np.tile(self._sizes[(self._seen + rows[:, IMAGE].astype(int)) % len(self._sizes)], 2)
        scales = sizes
        if self.mode == "FIT_LARGE_SIZE_AND_PAD":
            shares = sizes / np.tile([resize.width, resize.height], 2)
            boxes = (boxes - 0.5) * shares.max(1, keepdims=True) / shares + 0.5
        elif self.mode == "FIT_SMALL_SIZE" and resize.height_scale and resize.width_scale:
            scales = np.tile([resize.width_scale, resize.height_scale], 2)
        rows[:, CORNERS] = (boxes * scales).clip(0, sizes) + np.array([0, 0, 1, 1])
        return rows

    def progress(self) -> Any:
        return self._seen if self.param.name_size_file else None

    def resume(self, progress: Any) -> None:
        self._seen = progress or 0
