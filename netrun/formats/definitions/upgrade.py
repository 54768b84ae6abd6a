"""Rewrites Caffe's older syntaxes of nets and solvers as today's, so that nothing above this module meets them."""

from itertools import zip_longest

from netrun.errors import require
from netrun.formats import schema
from netrun.formats.definitions import v0_syntax
from netrun.formats.definitions.fork_meanings import settle_meanings
from netrun.formats.schema import Message
from netrun.logs import log

# V1 type names that do not follow from their enum's name.
_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BN": "BN",
    "BNLL": "BNLL",
    "CONVOLUTION3D": "Convolution",
    "CROP": "AutoCrop",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "POOLING3D": "Pooling",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_SOLVER_TYPES = {name.upper(): name for name in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")}


def upgrade_net(old: Message, know_forks: bool = True) -> tuple[Message, list[int | None]]:
    """The net in today's syntax and, for each of its layers, the index of the written layer that it came from."""
    require(not (old.layer and old.layers), "the net mixes `layer` with the old `layers`; use only one of them")
    net = schema.NetParameter()
    net.CopyFrom(old)
    for name in "layer", "layers", "input", "input_dim", "input_shape":
        net.ClearField(name)
    origins: list[int | None] = []
    if old.input:
        net.layer.append(_input_layer(old))
        origins.append(None)
    if any(layer.HasField("layer") for layer in old.layers):
        layers = v0_syntax.upgrade_layers(old.layers)
    else:
        layers = enumerate(old.layer or map(_from_v1, old.layers))
    for origin, layer in layers:
        net.layer.add().CopyFrom(layer)
        origins.append(origin)
    if know_forks:
        settle_meanings(net.layer)
    return net, origins


def upgrade_solver(solver: Message) -> None:
    """Rewrite the solver's own fields in place. The nets written inside it stay as they are."""
    if solver.HasField("solver_type"):
        require(not solver.HasField("type"), "give either type or the old solver_type, not both")
        solver.type = _SOLVER_TYPES[schema.enum_name(solver, "solver_type")]
        solver.ClearField("solver_type")
    if solver.device_ids:
        solver.device_id = solver.device_ids[0]
        solver.ClearField("device_ids")


def _input_layer(net: Message) -> Message:
    layer = schema.LayerParameter(name="input", type="Input", top=net.input)
    count, shapes, sides = len(net.input), net.input_shape, net.input_dim
    wanted = 4 * count if sides and not shapes else 0
    require(len(sides) >= wanted, f"expected {wanted} input_dim, 4 per input, but got {len(sides)}")
    for field, surplus in ("input_dim", len(sides) - wanted), ("input_shape", len(shapes) - count):
        if surplus > 0:
            log.warning(
                "As in Caffe, the last %d %s are ignored: an input takes one input_shape, or else 4 input_dim",
                surplus,
                field,
            )
    for start in range(0, wanted, 4):
        layer.input_param.shape.add(dim=sides[start : start + 4])
    layer.input_param.shape.extend(shapes[:count])
    return layer


def _from_v1(old: Message) -> Message:
    kind = schema.enum_name(old, "type")
    special = {"type", "param", "blob_share_mode", "blobs_lr", "weight_decay", "softmaxloss_param", "strict_dim"}
    same = {field.name: value for field, value in old.ListFields() if field.name not in special}
    layer = schema.LayerParameter(type=_V1_TYPES.get(kind, kind.title().replace("_", "")), **same)
    for name, mode, rate, decay in zip_longest(old.param, old.blob_share_mode, old.blobs_lr, old.weight_decay):
        layer.param.add(name=name, share_mode=mode, lr_mult=rate, decay_mult=decay)
    if old.HasField("softmaxloss_param"):
        layer.loss_param.MergeFrom(old.softmaxloss_param)
    for source in layer.data_param, layer.image_data_param, layer.window_data_param:
        for name in filter(source.HasField, TRANSFORM_FIELDS):
            setattr(layer.transform_param, name, getattr(source, name))
            source.ClearField(name)
    return layer
