"""Classifies whole images."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.formats.files import PathLike
from netrun.pycaffe.exports import on_request
from netrun.pycaffe.image_net import ImageNet
from netrun.pycaffe.io import images


class Classifier(ImageNet):
    """Resizes each image to `image_dims`, by default the input's height and width, and scores crops of it.

    The other settings are the Transformer's.
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None or not len(image_dims) else image_dims

    def predict(self, inputs: Iterable[NDArray[Any]], oversample: bool = True) -> NDArray[Any]:
        """Each height x width x channels image's scores: the mean over ten crops, or else those of its centre."""
        resized = [images.resize_image(image, self.image_dims) for image in inputs]
        if not oversample:
            return self._score(images.crop_at(image, self.crop_dims, 0.5, 0.5) for image in resized)
        return self._score(images.oversample(resized, self.crop_dims)).reshape(len(resized), 10, -1).mean(axis=1)


__getattr__ = on_request(__name__, "caffe")
