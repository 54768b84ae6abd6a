"""Turns images into what a net's inputs expect, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.errors import DefinitionError, also, require, shape_text, suggestion
from netrun.pycaffe.io.images import resize_image


class Transformer:
    """Holds, for each input, the settings of

        blob = (resized image, transposed, with its channels swapped * raw_scale - mean) * input_scale

    `inputs` gives each input's shape, batch included. A step that was never set, or is None, is skipped.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float] = {}

    @also(ValueError)
    def preprocess(self, in_: str, data: ArrayLike) -> NDArray[np.float32]:
        """One sample for the input, as a new array, from a height x width x channels image."""
        shape, values = self._sample_shape(in_), np.array(data, np.float32)
        if len(shape) == 3 and values.shape[:2] != shape[1:]:
            values = resize_image(values, shape[1:])
        try:
            values = values.transpose(_given(self.transpose, in_, range(values.ndim)))
            values = values[_given(self.channel_swap, in_, slice(None)), ...]
            values *= _given(self.raw_scale, in_, 1)
            values -= _given(self.mean, in_, 0)
        except (IndexError, ValueError):
            hint = "" if in_ in self.transpose else "; is set_transpose missing?"
            raise DefinitionError(
                f"an image of {shape_text(np.shape(data))} does not suit the input {in_!r} of {shape_text(shape)}{hint}"
            ) from None
        values *= _given(self.input_scale, in_, 1)
        return values

    @also(ValueError)
    def deprocess(self, in_: str, data: ArrayLike) -> NDArray[Any]:
        """Undo all of `preprocess` but the resizing, for one sample or a batch of one."""
        shape, values = self._sample_shape(in_), np.asarray(data)
        swap, order = self.channel_swap.get(in_), self.transpose.get(in_)
        while values.ndim > len(shape) and len(values) == 1:
            values = values[0]
        require(
            values.ndim <= len(shape) or (swap is None and order is None),
            f"expected one sample of {in_!r}, but got {shape_text(values.shape)}",
        )
        values = values / np.float32(_given(self.input_scale, in_, 1))
        values += _given(self.mean, in_, 0)
        values /= _given(self.raw_scale, in_, 1)
        values = values if swap is None else values[np.argsort(swap)]
        return values.squeeze() if order is None else values.transpose(np.argsort(order))

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the image's axes: (2, 0, 1) puts the channels first."""
        axes = len(self._sample_shape(in_))
        require(len(order) == axes, f"expected an order of the {axes} axes of a sample of {in_!r}, but got {order}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the channels, once they are first: (2, 1, 0) turns RGB into BGR."""
        channels = self._sample_shape(in_)[0]
        require(len(order) == channels, f"expected an order of the {channels} channels of {in_!r}, but got {order}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Multiply before the mean is subtracted: 255 for a net that was trained on bytes."""
        self._sample_shape(in_)
        self.raw_scale[in_] = scale

    @also(ValueError)
    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """Subtract a value for each channel, or a channels x height x width image, resized if need be."""
        shape, given = self._sample_shape(in_), np.asarray(mean)
        values = given[None] if given.ndim == 2 else given
        require(
            values.ndim in (1, len(shape)) and len(values) in (shape[0], 1 if values.ndim > 1 else None),
            f"the mean is {shape_text(given.shape)}, but a sample of {in_!r} is {shape_text(shape)}",
        )
        if values.ndim == 1:
            values = values.reshape(-1, *[1] * (len(shape) - 1))
        elif values.shape[1:] != shape[1:]:
            values = resize_image(np.moveaxis(values, 0, -1), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = values

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Multiply after the mean is subtracted."""
        self._sample_shape(in_)
        self.input_scale[in_] = scale

    def _sample_shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise DefinitionError(f"the transformer has no input {name!r}{suggestion(name, self.inputs, listing=True)}")
        return tuple(self.inputs[name])[1:]


def _given(settings: Mapping[str, Any], name: str, default: Any) -> Any:
    return default if settings.get(name) is None else settings[name]
