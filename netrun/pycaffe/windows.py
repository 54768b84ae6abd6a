"""The window sizes that a layer's message states, read without knowing its bottom's shape."""

from netrun.formats.schema import Message
from netrun.layer_types import LayerType
from netrun.layer_types.convolution import WINDOW_DEFAULTS, Convolution, Im2col
from netrun.layer_types.pooling import Pooling
from netrun.layer_types.window_options import per_axis
from netrun.plan.graph import Shape


def slides(kind: str) -> bool:
    """Whether layers of this type can slide a window over their bottom."""
    return issubclass(LayerType.types.get(kind, LayerType), Convolution | Im2col | Pooling)


def window_sizes(layer: Message) -> dict[str, Shape]:
    """kernel_size, stride, pad and dilation, each for every axis or once for all. Empty if no window slides."""
    if not slides(layer.type) or layer.pooling_param.global_pooling:
        return {}
    param = getattr(layer, LayerType.types[layer.type].options[0])
    given = {field.name: value for field, value in param.ListFields()}
    counts = [len(given[name]) for name in WINDOW_DEFAULTS if not isinstance(given.get(name, 0), int)]
    axes = 2 if any(name.endswith(("_h", "_w")) for name in given) else max(counts, default=1)
    fields = filter(param.DESCRIPTOR.fields_by_name.__contains__, WINDOW_DEFAULTS)
    return {"dilation": (1,) * axes} | {name: per_axis(param, name, axes, WINDOW_DEFAULTS[name]) for name in fields}
