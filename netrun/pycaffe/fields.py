"""Fills a layer's message from the keyword arguments of a NetSpec layer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from netrun.errors import DefinitionError, suggestion
from netrun.formats import schema
from netrun.formats.schema import Message

# A type's own options, by the name of their message: Pooling's are the PoolingParameter in pooling_param.
_OPTIONS = {
    field.message_type.name.removesuffix("Parameter"): field
    for field in schema.LayerParameter.DESCRIPTOR.fields
    if field.name.endswith("_param")
}


def layer_message(kind: str, settings: Mapping[str, Any], **wiring: Any) -> Message:
    """Each setting goes to the type's own options if they have such a field, and else to the layer itself."""
    layer = schema.LayerParameter(type=kind, **wiring)
    options = _OPTIONS.get(kind)
    own = options.message_type.fields_by_name if options else {}
    for name, value in settings.items():
        if name not in own and name not in layer.DESCRIPTOR.fields_by_name:
            hint = suggestion(name, [*own, *layer.DESCRIPTOR.fields_by_name]) if options else _owners(name)
            raise DefinitionError(f"a {kind} layer has no field {name!r}{hint}")
        _assign(getattr(layer, options.name) if options and name in own else layer, name, value)
    return layer


def _owners(name: str) -> str:
    owners = [field.name for field in _OPTIONS.values() if name in field.message_type.fields_by_name]
    return f"; give it in a dictionary, as {' or '.join(owners)}" if owners else ""


def _assign(message: Message, name: str, value: Any) -> None:
    """A dictionary fills a message. A repeated field takes a sequence, or one item."""
    owner, fields = message.DESCRIPTOR.name, message.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise DefinitionError(f"{owner} has no field {name!r}{suggestion(name, fields)}")
    target = getattr(message, name)
    repeated = hasattr(target, "extend")
    for item in value if repeated and isinstance(value, list | tuple | range | np.ndarray) else [value]:
        if not fields[name].message_type:
            try:
                target.append(item) if repeated else setattr(message, name, item)
            except (TypeError, ValueError) as error:
                raise DefinitionError(f"{name} of {owner} cannot be {item!r}: {error}") from None
        elif isinstance(item, Mapping):
            inner = target.add() if repeated else target
            for pair in item.items():
                _assign(inner, *pair)
        else:
            raise DefinitionError(f"{name} of {owner} takes a dictionary, not {item!r}")
