"""Builds each layer as OpenCV computes it, where that is not as Caffe or a fork does."""

import math

from netrun.dnn.custom_layers import CustomLayer, is_custom
from netrun.dnn.detection import Detections, PixelDetections, Priors, Proposals
from netrun.dnn.layers import Layer
from netrun.errors import require
from netrun.formats.schema import Message
from netrun.layer_types import Builder, Context, LayerType, Role, type_of
from netrun.layer_types.base import ANY, reshaped
from netrun.layer_types.convolution import Convolution
from netrun.layer_types.forks.detectors.output import DetectionOutput
from netrun.layer_types.forks.detectors.priors import PriorBox
from netrun.layer_types.forks.detectors.proposal import Proposal
from netrun.layer_types.forks.normalization import Normalize
from netrun.layer_types.linear import PReLU, Scale
from netrun.layer_types.normalization import LRN, MVN
from netrun.layer_types.shapes import Silence
from netrun.logs import log
from netrun.plan import ops
from netrun.plan.graph import Value

# Caffe's options that OpenCV does not read.
_IGNORED = {
    "dropout_param": ("sample_weights_test",),
    "inner_product_param": ("transpose",),
    "log_param": ("base", "scale", "shift"),
    "lrn_param": ("k",),
    "nms_param": ("eta",),
    "pooling_param": ("round_mode",),
    "prior_box_param": ("img_size", "img_h", "img_w"),
    "slice_param": ("slice_dim",),
    "swish_param": ("beta",),
}


class _PassOn(LayerType, abstract=True):
    """A Silence, whose outputs in OpenCV are its inputs."""

    bottoms = tops = (1, ANY)

    def emit(self, net: Builder, *bottoms: Value) -> list[Value]:
        return [net.apply(ops.Copy(), x) for x in bottoms]


class _FaintLRN(LRN, abstract=True):
    """An LRN whose alpha is 0.0001 unless it is given, not 1."""

    def setup(self) -> None:
        self.param.alpha = self.param.alpha if self.param.HasField("alpha") else 1e-4


class _Standardize(MVN, abstract=True):
    """An MVN that adds eps to the variance, not to the deviation."""

    def emit(self, net: Builder, x: Value) -> Value:
        p, axes = self.param, tuple(range(1 if self.param.across_channels else 2, len(x.shape)))
        require(axes, "the bottom has no axes to normalise over")
        y = net.apply(ops.Scale(0), x, None, net.apply(ops.Reduce(axes, mean=True, keep=True, coefficient=-1), x))
        if not p.normalize_variance:
            return y
        variance = net.apply(ops.Reduce(axes, mean=True, keep=True), y, y)
        return net.apply(ops.Scale(0), y, net.apply(ops.Power(1, p.eps, -0.5), variance))


class _ScaleBySize(Scale, abstract=True):
    """A Scale whose second bottom only needs as many values as some of x's axes from `axis` on, or from the first."""

    def emit(self, net: Builder, x: Value, scale: Value | None = None) -> Value:
        for axis in (self.param.axis, 0) if scale else ():
            for stop in range(axis + 1, len(x.shape) + 1):
                if scale and math.prod(x.shape[axis:stop]) == scale.size and not self.param.bias_term:
                    return net.apply(ops.Scale(axis), x, reshaped(net, scale, x.shape[axis:stop]))
        return super().emit(net, x, scale)


_VERSIONS: dict[type[LayerType], type[LayerType]] = {
    DetectionOutput: Detections,
    LRN: _FaintLRN,
    MVN: _Standardize,
    PriorBox: Priors,
    Proposal: Proposals,
    Scale: _ScaleBySize,
    Silence: _PassOn,
}


def make(layer: Layer, spec: Message, context: Context) -> LayerType:
    """Returns the layer, checked. `spec` is a copy of its definition, which this may change."""
    if is_custom(layer):
        return CustomLayer(spec, context, layer)
    kind, unknown = type_of(spec), dict(layer.unknown_options)
    require(
        not (kind.runs_user_code or kind.writes_files or kind.role is Role.DATA),
        f"OpenCV has no {layer.type} layer; give it a class with dnn_registerLayer, or use netrun.Net",
    )
    _fit_weights(kind, spec, layer)
    if kind is DetectionOutput and unknown.pop("normalized_bbox", "true").lower() in ("false", "0"):
        kind = PixelDetections
    if ignored := [*unknown, *_drop_ignored(spec)]:
        log.warning("%s: as in OpenCV, this is ignored: %s", layer.place, ", ".join(ignored))
    built = _VERSIONS.get(kind, kind)(spec, context)
    built.check()
    return built


def _fit_weights(kind: type[LayerType], spec: Message, layer: Layer) -> None:
    """Sets the options that OpenCV takes from the weights that a layer has."""
    if issubclass(kind, Convolution):
        spec.convolution_param.bias_term = len(layer.weights) > 1
    elif kind in (PReLU, Normalize) and layer.weights:
        getattr(spec, kind.options[0]).channel_shared = layer.weights[0].size == 1


def _drop_ignored(message: Message) -> list[str]:
    """Clears the options that OpenCV does not read. Returns the names of those that would have made a difference."""
    names = []
    for field, block in message.ListFields():
        if field.name.endswith("_param"):
            names += _drop_ignored(block)
            pads = [field.name for field, _ in block.ListFields() if field.name in ("pad_h", "pad_w")]
            for name in *_IGNORED.get(field.name, ()), *(pads if len(pads) == 1 else ()):  # it reads both, or neither
                given = getattr(block, name)
                block.ClearField(name)
                names += [name] * (given != getattr(block, name))
    return names
