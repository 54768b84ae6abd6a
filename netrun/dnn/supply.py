"""Gives Caffe's models back to a `cv2` that cannot read them. All else that it does stays its own."""

import functools
from collections.abc import Callable
from typing import Any

from netrun.dnn import custom_layers, models, reading
from netrun.dnn.net import Net

_REMOVED_CONSTANTS = {"DNN_BACKEND_HALIDE": 1}  # OpenCV 4's samples list it among their choices
_MODELS: list[type[models.Model]] = [models.Model, *models.Model.__subclasses__()]


def complete(cv2: Any) -> None:
    if not hasattr(cv2, "dnn") or hasattr(cv2.dnn, "readNetFromCaffe"):
        return
    cv2.dnn.readNetFromCaffe = reading.readNetFromCaffe
    cv2.dnn.readNet = _reader(cv2.dnn.readNet)
    cv2.dnn_registerLayer = _both(cv2.dnn_registerLayer, custom_layers.registerLayer)
    cv2.dnn_unregisterLayer = _both(cv2.dnn_unregisterLayer, custom_layers.unregisterLayer)
    vars(cv2.dnn).update(_REMOVED_CONSTANTS | vars(cv2.dnn))
    for ours in _MODELS:
        if theirs := getattr(cv2.dnn, ours.__name__, None):
            either = _model_class(theirs, ours)
            setattr(cv2.dnn, ours.__name__, either)
            setattr(cv2, f"dnn_{ours.__name__}", either)


def _reader(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def read(*arguments: Any, **named: Any) -> Any:
        return (reading.readNet if reading.is_caffe(*arguments, **named) else theirs)(*arguments, **named)

    return read


def _both(theirs: Callable[..., None], ours: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def call(*arguments: Any, **named: Any) -> None:
        theirs(*arguments, **named)
        ours(*arguments, *map(named.get, sorted(named, reverse=True)))  # "type", then "class"

    return call


def _model_class(theirs: Any, ours: type[models.Model]) -> type:
    """Returns a class that makes one of ours for a Caffe model, and else one of theirs. Its subclasses are theirs."""

    class Either(type):
        def __call__(cls, *arguments: Any, **named: Any) -> Any:
            if cls is not either:
                return super().__call__(*arguments, **named)
            given = *arguments, *named.values()
            caffe = any(isinstance(one, Net) for one in given) or reading.is_caffe(*given)
            return (ours if caffe else theirs)(*arguments, **named)

        def __instancecheck__(cls, model: object) -> bool:
            return isinstance(model, ours | theirs) if cls is either else super().__instancecheck__(model)

    either = Either(ours.__name__, (theirs,), {})
    return either
