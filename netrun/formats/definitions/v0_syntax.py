"""Caffe's first syntax, in which one message held the options of every type of layer."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from netrun.errors import located, require, suggestion
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.logs import log

_WEIGHTED = "num_output biasterm weight_filler bias_filler"
# Each type's name today, the message that takes its options, and those options.
_TYPES = {
    "accuracy": ("Accuracy", "", ""),
    "bnll": ("BNLL", "", ""),
    "concat": ("Concat", "concat_param", "concat_dim"),
    "conv": ("Convolution", "convolution_param", f"{_WEIGHTED} pad kernelsize stride group"),
    "data": ("Data", "data_param", "source batchsize rand_skip"),
    "dropout": ("Dropout", "dropout_param", "dropout_ratio"),
    "euclidean_loss": ("EuclideanLoss", "", ""),
    "flatten": ("Flatten", "", ""),
    "hdf5_data": ("HDF5Data", "hdf5_data_param", "source batchsize"),
    "hdf5_output": ("HDF5Output", "", "hdf5_output_param"),
    "im2col": ("Im2col", "convolution_param", "pad kernelsize stride"),
    "images": ("ImageData", "image_data_param", "source batchsize rand_skip shuffle_images new_height new_width"),
    "infogain_loss": ("InfogainLoss", "infogain_loss_param", "source"),
    "innerproduct": ("InnerProduct", "inner_product_param", _WEIGHTED),
    "lrn": ("LRN", "lrn_param", "local_size alpha beta k"),
    "multinomial_logistic_loss": ("MultinomialLogisticLoss", "", ""),
    "pool": ("Pooling", "pooling_param", "pad kernelsize stride pool"),
    "relu": ("ReLU", "", ""),
    "sigmoid": ("Sigmoid", "", ""),
    "softmax": ("Softmax", "", ""),
    "softmax_loss": ("SoftmaxWithLoss", "", ""),
    "split": ("Split", "", ""),
    "tanh": ("TanH", "", ""),
    "window_data": (
        "WindowData",
        "window_data_param",
        "source batchsize det_fg_threshold det_bg_threshold det_fg_fraction det_context_pad det_crop_mode",
    ),
}
_RENAMED = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_TRANSFORMS = ("scale", "meanfile", "cropsize", "mirror")


def upgrade_layers(connections: Sequence[Message]) -> Iterator[tuple[int, Message]]:
    """Yields (index as written, layer). A padding layer becomes the `pad` of the layers that read its top."""
    paddings: dict[str, Message] = {}  # by top
    for index, connection in enumerate(connections):
        with located(f"layer {connection.layer.name or connection.name!r}"):
            require(connection.HasField("layer"), "the net mixes the V0 and V1 syntaxes; use only one of them")
            kind, bottoms = connection.layer.type, list(connection.bottom)
            padding = next((paddings[bottom] for bottom in bottoms if bottom in paddings), None)
            require(
                padding is None or (kind in ("conv", "pool") and len(bottoms) == 1),
                "only a conv or pool layer with one bottom can follow a padding layer",
            )
            if kind == "padding":
                require(len(bottoms) == len(connection.top) == 1, "a padding layer has one bottom and one top")
                paddings[connection.top[0]] = connection
                continue
            for top in connection.top:
                paddings.pop(top, None)
            yield index, _upgrade(connection, padding)


def _upgrade(connection: Message, padding: Message | None) -> Message:
    old = connection.layer
    require(old.type in _TYPES, f"unknown V0 layer type {old.type!r}{suggestion(old.type, _TYPES, listing=True)}")
    kind, owner, known = _TYPES[old.type]
    given = {field.name: value for field, value in old.ListFields() if field.name != "type"}
    if padding is not None:
        given["pad"] = padding.layer.pad
    layer = schema.LayerParameter(type=kind, bottom=(padding or connection).bottom, top=connection.top)
    for rate, decay in zip_longest(given.pop("blobs_lr", ()), given.pop("weight_decay", ())):
        layer.param.add(lr_mult=rate, decay_mult=decay)
    for name, value in given.items():
        if name in ("name", "blobs"):
            _set(layer, name, value)
        elif name in _TRANSFORMS:
            _set(layer.transform_param, name, value)
        elif name in known.split():
            _set(getattr(layer, owner) if owner else layer, name, value)
        else:
            log.warning("Layer %r: a %s layer ignores %s", old.name, old.type, name)
    return layer


def _set(message: Message, old_name: str, value: object) -> None:
    name = _RENAMED.get(old_name, old_name.removeprefix("det_"))
    now_repeated = isinstance(value, int) and not message.DESCRIPTOR.fields_by_name[name].has_presence
    message.MergeFrom(type(message)(**{name: [value] if now_repeated else value}))
