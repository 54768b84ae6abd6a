"""OpenCV's classes that put an image through a net and read the result. They prepare it with the user's `cv2`."""

import importlib
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from netrun.dnn.layers import Floats
from netrun.dnn.net import Net, as_opencv_error
from netrun.dnn.reading import readNet
from netrun.errors import require
from netrun.layer_types import type_of


def _setter(name: str) -> Any:
    def set_option(model: "Model", *values: Any, **named: Any) -> "Model":
        values = *values, *named.values()
        model._options[name] = values if values[1:] else values[0]
        return model

    return set_option


class Model:
    """A net, from its files or as it is, with the way to prepare its input."""

    def __init__(self, model: Any = "", config: Any = "", network: Net | None = None) -> None:
        self._net = network or (model if isinstance(model, Net) else readNet(model, config))
        self._options: dict[str, Any] = {"outputs": self._net.getUnconnectedOutLayersNames()}
        shapes = self._net.getLayer(0).spec.input_param.shape
        self.setInputParams(size=tuple(shapes[0].dim[:1:-1]) if shapes else ())

    def setInputParams(
        self, scale: Any = 1, size: Any = (), mean: Any = 0, swapRB: bool = False, crop: bool = False
    ) -> None:
        self._options |= {"scale": scale, "size": size, "mean": mean, "swapRB": swapRB, "crop": crop}

    setInputScale, setInputSize, setInputMean = _setter("scale"), _setter("size"), _setter("mean")
    setInputSwapRB, setInputCrop, setOutputNames = _setter("swapRB"), _setter("crop"), _setter("outputs")

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def predict(self, frame: NDArray[Any]) -> tuple[Floats, ...]:
        """Returns the net's outputs for an image."""
        scale, size, mean, swap, crop = (self._options[name] for name in ("scale", "size", "mean", "swapRB", "crop"))
        with as_opencv_error():
            require(len(size) == 2 and all(size), "the input's size is not known; call setInputSize")
        blob = importlib.import_module("cv2").dnn.blobFromImage(frame, 1, size, mean, swap, crop)
        scales = np.float32(scale).reshape(-1, 1, 1)[: blob.shape[1]]
        self._net.setInput(blob * scales)
        if self._takes_size():
            self._net.setInput([[size[1], size[0], 1.6]], "im_info")
        return self._net.forward(self._options["outputs"])

    def _takes_size(self) -> bool:
        """Whether it is a Faster R-CNN or an R-FCN."""
        return self._net.getLayer(0).outputNameToIndex("im_info") >= 0


class ClassificationModel(Model):
    setEnableSoftmaxPostProcessing = _setter("softmax")

    def classify(self, frame: NDArray[Any]) -> tuple[int, float]:
        """Returns the best class and its score."""
        scores = self.predict(frame)[0].ravel()
        best = 1 / np.exp(scores - scores.max()).sum() if self._options.get("softmax") else scores.max()
        return int(scores.argmax()), float(best)


class SegmentationModel(Model):
    def segment(self, frame: NDArray[Any]) -> NDArray[np.uint8]:
        """Returns each pixel's best class."""
        return self.predict(frame)[0][0].argmax(0).astype(np.uint8)


class KeypointsModel(Model):
    def estimate(self, frame: NDArray[Any], thresh: float = 0.5) -> Floats:
        """Returns the x and y of each heat map's peak but the last's, or -1 where it is too low."""
        maps = self.predict(frame)[0][0]
        if maps.ndim == 2:  # the net gives the points themselves
            return maps[:, :2]
        (height, width), flat = maps.shape[1:], maps[:-1].reshape(len(maps) - 1, -1)
        points = np.column_stack(np.divmod(flat.argmax(1), width)[::-1]) * np.divide(
            frame.shape[1::-1], (width, height)
        )
        return np.where(flat.max(1, keepdims=True) > thresh, points, -1).astype(np.float32)


class DetectionModel(Model):
    def detect(self, frame: NDArray[Any], confThreshold: float = 0.5, nmsThreshold: float = 0) -> tuple[Any, Any, Any]:
        """Returns the classes, scores and (left, top, width, height) of the boxes. The net has suppressed overlaps."""
        last = self._net.getLayer(self._net.getLayerNames()[-1])
        with as_opencv_error():
            require(type_of(last.spec).gives_boxes, f"{last.place}: a detector must end in a DetectionOutput")
        rows = np.concatenate([output.reshape(-1, 7) for output in self.predict(frame)])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        sides = np.array(self._options["size"] if self._takes_size() else frame.shape[1::-1], np.float32)
        corners = rows[:, 3:].reshape(-1, 2, 2)
        in_pixels = (np.diff(np.trunc(corners), axis=1) >= 2).all(2, keepdims=True)
        near, far = np.trunc(np.where(in_pixels, corners, corners * sides)).swapaxes(0, 1)
        start = near.clip(0, sides - 1)
        boxes = np.hstack([start, (far - near + 1).clip(1, sides - start)]).astype(np.int32)
        return (rows[:, 1].astype(np.int32), rows[:, 2].copy(), boxes) if len(rows) else ((), (), ())
