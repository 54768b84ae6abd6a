"""Fills a layer's message from the keyword arguments of a NetSpec layer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from netrun.errors import DefinitionError, also, suggestion
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.layer_types import LayerType

# A type's own options, by the name of their message: Pooling's are the PoolingParameter in pooling_param.
_OPTIONS = {
    field.message_type.name.removesuffix("Parameter"): field
    for field in schema.LayerParameter.DESCRIPTOR.fields
    if field.name.endswith("_param")
}


def param_name_dict() -> dict[str, str]:
    """The stem of each type's options field: "Pooling" gives "pooling"."""
    return {kind: field.name.removesuffix("_param") for kind, field in _OPTIONS.items()}


def layer_message(kind: str, settings: Mapping[str, Any], **wiring: Any) -> Message:
    """Each setting goes to the type's own options if they have such a field, and else to the layer itself."""
    layer = schema.LayerParameter(type=kind, **wiring)
    read = LayerType.types.get(kind, LayerType).options  # a Deconvolution's are in convolution_param
    options = _OPTIONS.get(kind) or (layer.DESCRIPTOR.fields_by_name[read[0]] if read else None)
    own = options.message_type.fields_by_name if options else {}
    for name, value in settings.items():
        if name not in own and name not in layer.DESCRIPTOR.fields_by_name:
            hint = suggestion(name, [*own, *layer.DESCRIPTOR.fields_by_name]) if options else _owners(name)
            with also(AttributeError):
                raise DefinitionError(f"a {kind} layer has no field {name!r}{hint}")
        assign_proto(getattr(layer, options.name) if options and name in own else layer, name, value)
    return layer


def _owners(name: str) -> str:
    owners = [field.name for field in _OPTIONS.values() if name in field.message_type.fields_by_name]
    return f"; give it in a dictionary, as {' or '.join(owners)}" if owners else ""


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set a message's field. A dictionary fills a message. A repeated field takes a sequence, or one item."""
    owner, fields = proto.DESCRIPTOR.name, proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        with also(AttributeError):
            raise DefinitionError(f"{owner} has no field {name!r}{suggestion(name, fields)}")
    target = getattr(proto, name)
    repeated = hasattr(target, "extend")
    for item in val if repeated and isinstance(val, list | tuple | range | np.ndarray) else [val]:
        if not fields[name].message_type:
            plain = int(item) if isinstance(item, bool | np.bool_) else item  # protobuf once took `pad=True` as 1
            try:
                target.append(plain) if repeated else setattr(proto, name, plain)
            except (TypeError, ValueError) as error:
                with also(type(error)):
                    raise DefinitionError(f"{name} of {owner} cannot be {item!r}: {error}") from None
        elif isinstance(item, Mapping):
            inner = target.add() if repeated else target
            for pair in item.items():
                assign_proto(inner, *pair)
        elif repeated and getattr(item, "DESCRIPTOR", None) is fields[name].message_type:
            target.append(item)
        else:
            with also(TypeError), also(AttributeError):  # pycaffe's is the first if the field is repeated
                raise DefinitionError(f"{name} of {owner} takes a dictionary, not {item!r}")
