"""Classifies windows of images, as R-CNN does."""

import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.errors import NetrunError, also, require, shape_text
from netrun.formats.files import PathLike
from netrun.pycaffe.exports import on_request
from netrun.pycaffe.image_net import ImageNet
from netrun.pycaffe.io import load_image, resize_image

Window = Sequence[int] | NDArray[Any]  # top, left, bottom, right


class Detector(ImageNet):
    """Warps each window to the input's size, of which a border of `context_pad` pixels shows the surroundings.

    The other settings are the Transformer's.
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        zeros = np.zeros(self.blobs[name].shape[1:], np.float32)
        require(
            0 <= 2 * (context_pad or 0) < min(zeros.shape[1:]),
            f"a context_pad of {context_pad} does not fit an input of {shape_text(zeros.shape[1:])}",
        )
        self.context_pad = context_pad
        self.crop_mean = self.transformer.deprocess(name, zeros)  # fills what lies outside the image
        self.crop_dims = np.array(self.crop_mean.shape)

    def detect_windows(self, images_windows: Iterable[tuple[PathLike, Iterable[Window]]]) -> list[dict[str, Any]]:
        """A dictionary of "filename", "window" and "prediction" for each window of each (file, windows) pair."""
        detections: list[dict[str, Any]] = []
        for filename, given in images_windows:
            image, windows = load_image(filename, color=self.crop_dims[2] != 1), list(given)
            scores = self._score(self.crop(image, window) for window in windows) if windows else ()
            for window, prediction in zip(windows, scores, strict=True):
                detections.append({"window": window, "prediction": prediction, "filename": filename})
        return detections

    def detect_selective_search(self, image_fnames: Iterable[PathLike]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of the package selective_search_ijcv_with_python, which runs MATLAB."""
        try:
            search = importlib.import_module("selective_search_ijcv_with_python")
        except ImportError as error:
            with also(ImportError):
                raise NetrunError(f"cannot search for windows ({error}); give your own to detect_windows") from None
        paths = [str(Path(name).absolute()) for name in image_fnames]
        return self.detect_windows(zip(paths, search.get_windows(paths, cmd="selective_search_rcnn"), strict=True))

    @also(ValueError)
    def crop(self, im: NDArray[Any], window: Window) -> NDArray[Any]:
        """The window's part of the image or, with a `context_pad`, that and its surroundings at the input's size."""
        require(len(window) == 4, f"a window is (top, left, bottom, right), not {window}")
        first, last = np.reshape(window, (2, 2)).astype(float)
        overlaps = (np.maximum(first, 0) < np.minimum(last + bool(self.context_pad), im.shape[:2])).all()
        require(overlaps, f"the window {window} covers no part of the {shape_text(im.shape[:2])} image")
        if not self.context_pad:
            return im[_region(first.clip(0), last)]
        size, half = self.crop_dims[:2], (last - first + 1) / 2
        reach = size / (size - 2 * self.context_pad) * half
        first, last = np.round(first + half - reach), np.round(first + half + reach)
        zoom = size / (last - first + 1)
        start = np.round((-first).clip(0) * zoom)
        first, last = first.clip(0, im.shape[:2]), last.clip(0, im.shape[:2])
        sides = np.minimum(np.round((last - first + 1) * zoom), size - start)
        crop = self.crop_mean.copy()
        crop[_region(start, start + sides)] = resize_image(im[_region(first, last)], sides)
        return crop


def _region(starts: Iterable[float], stops: Iterable[float]) -> tuple[slice, ...]:
    return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))


__getattr__ = on_request(__name__, "caffe os")
