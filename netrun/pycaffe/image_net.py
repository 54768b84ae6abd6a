"""What Classifier and Detector share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.errors import also, require, shape_text
from netrun.formats import schema
from netrun.formats.files import PathLike
from netrun.net import Net
from netrun.pycaffe.io import Transformer


class ImageNet(Net):
    """A trained net, with a `transformer` that prepares images for its first input."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, schema.TEST, pretrained_file)
        require(self.inputs, f"{model_file} has no Input layer; give the net's deploy prototxt")
        name = self.inputs[0]
        shape = self.blobs[name].shape
        require(len(shape) == 4, f"{model_file}: the input {name!r} is {shape_text(shape)}, not a batch of images")
        self.transformer = Transformer({name: shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    @also(ValueError)
    def _score(self, images: Iterable[NDArray[Any]]) -> NDArray[Any]:
        """The first output for each of any number of images."""
        name, output = self.inputs[0], self.outputs[0]
        samples = [self.transformer.preprocess(name, image) for image in images]
        require(samples, "there are no images to score")
        wanted, (channels, *sides) = self.blobs[name].shape[1:], samples[0].shape
        require(
            channels == wanted[0],
            f"images of {shape_text([*sides, channels])} do not suit the input {name!r} of {shape_text(wanted)}",
        )
        inputs: dict[str, Any] = {name: np.stack(samples)}
        return self.forward_all(**inputs)[output]
