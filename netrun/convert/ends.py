"""Changes the ends of a deploy net: cuts it at other outputs, or puts its preprocessing in front."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netrun.convert.targets.vocabulary import Names
from netrun.data.image_transform import ImageTransform
from netrun.errors import require, shape_text, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats
from netrun.net.definition.deploy import Deployment
from netrun.net.definition.input_shapes import brings_data, input_layer

Layers = list[tuple[int | None, Message]]  # each with its index in the deploy net, unless it is new


def cut(deployment: Deployment, outputs: Sequence[str]) -> Deployment:
    """The net with only these outputs, each of which is its blob's last value, and only the layers that they need."""
    layers, names = _layers(deployment)
    made = [top for _, spec in layers for top in spec.top]
    for blob in outputs:
        require(blob in made, f"the deploy net has no blob {blob!r}{suggestion(blob, made)}")
    needed, kept, inputs = set(outputs), Layers(), {}
    for index, spec in reversed(layers):
        if tops := [top for top in spec.top if top in needed]:
            if brings_data(spec):
                inputs.update(shapes := {top: deployment.inputs[top] for top in tops})
                spec = input_layer(spec.name, shapes)
            kept.insert(0, (index, spec))
            needed = needed.difference(tops).union(spec.bottom)
    unread = dict[str, None]()
    for _, spec in kept:
        unread = {blob: None for blob in unread if blob not in spec.bottom} | dict.fromkeys(spec.top)
    for blob in (blob for blob in dict.fromkeys(outputs) if blob not in unread):  # in Caffe, nothing reads an output
        require(blob not in inputs, f"{blob!r} is an input, so it cannot be an output")
        _rename(kept, blob, inner := names.new(f"{blob}_inner"))
        kept.append((None, schema.LayerParameter(name=names.new(blob), type="Split", bottom=[inner], top=[blob])))
    if spare := [blob for blob in unread if blob not in outputs]:
        kept.append((None, schema.LayerParameter(name=names.new("unused"), type="Silence", bottom=spare)))
    transforms = {blob: transform for blob, transform in deployment.preprocessing.items() if blob in inputs}
    inputs = {blob: shape for blob, shape in deployment.inputs.items() if blob in inputs}
    return replace(deployment, definition=_definition(deployment, kept), inputs=inputs, preprocessing=transforms)


def with_preprocessing(deployment: Deployment) -> Deployment:
    """The net that takes BGR pixels, and orders, shifts and scales them in layers that hold their own weights."""
    (layers, names), left = _layers(deployment), {}
    for blob, transform in deployment.preprocessing.items():
        new = _preparing(blob, deployment.inputs[blob][1:], transform, names)
        at = 1 + next(at for at, (_, spec) in enumerate(layers) if blob in spec.top)
        _rename(layers[at:], blob, new[-1].top[0])
        layers[at:at] = [(None, spec) for spec in new]
        left[blob] = replace(transform, mean_file="", mean_value=(), mean_image=None)
        left[blob] = replace(left[blob], scale=1, channel_scale=(), rgb=False)
    return replace(deployment, definition=_definition(deployment, layers), preprocessing=left)


def _preparing(blob: str, shape: Sequence[int], transform: ImageTransform, names: Names) -> list[Message]:
    layers, channels, bottoms = list[Message](), shape[0], [blob]

    def add(kind: str, role: str, *arrays: Floats, tops: int = 1, **options: object) -> None:
        made = [names.new(f"{blob}_{role}") for _ in range(tops)]
        frozen = [{"lr_mult": 0, "decay_mult": 0}] * len(arrays)
        layers.append(schema.LayerParameter(name=made[0], type=kind, bottom=bottoms, top=made, param=frozen, **options))
        for array in arrays:
            layers[-1].blobs.add(shape={"dim": array.shape}, data=array.ravel())
        bottoms[:] = made[::-1]

    if transform.rgb and channels == 3:
        add("Slice", "channel", tops=3)
        add("Concat", "rgb")
    mean, scale = transform.read_mean(), np.multiply(transform.channel_scale or (1,), transform.scale)
    mean = np.zeros((1, 1, 1), np.float32) if mean is None else mean
    require(
        {len(mean), len(scale)} <= {1, channels},
        f"the mean or the scale is not for the {channels} channels of {blob!r}",
    )
    if mean.size > len(mean):
        centre = (slice((own - side) // 2, (own + side) // 2) for own, side in zip(mean.shape, shape, strict=True))
        image = mean[tuple(centre)]
        require(image.shape == shape, f"the mean is {shape_text(mean.shape)}, but {blob!r} takes {shape_text(shape)}")
        add("Bias", "centred", -image, bias_param={"num_axes": 3})
        mean = np.zeros(1, np.float32)
    factors = np.broadcast_to(scale, channels)
    add("Scale", "prepared", factors, -mean.ravel() * factors, scale_param={"bias_term": True})
    return layers


def _layers(deployment: Deployment) -> tuple[Layers, Names]:
    specs = deployment.definition.message.layer
    names = Names(name for spec in specs for name in (spec.name, *spec.top))
    return list(enumerate(map(copy.deepcopy, specs))), names


def _rename(layers: Layers, old: str, new: str) -> None:
    for _, spec in layers:
        for names in spec.bottom, spec.top:
            names[:] = [new if name == old else name for name in names]


def _definition(deployment: Deployment, layers: Layers) -> NetDefinition:
    old = deployment.definition
    net = schema.NetParameter(name=old.message.name or None, layer=[spec for _, spec in layers])
    lines = {at: old.lines[index] for at, (index, _) in enumerate(layers) if index in old.lines}
    return NetDefinition(net, old.path, lines)
