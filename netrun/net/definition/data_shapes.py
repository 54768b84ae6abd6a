"""The old name of input_shapes.py, until its users have switched."""

from collections.abc import Mapping
from pathlib import Path

from netrun.formats.schema import Message
from netrun.layer_types import Context, describe_layer
from netrun.net.definition.input_shapes import (
    InputShapes,
    batched,
    brings_data,
    by_name,
    data_layers,
    input_layer,
    known_shapes,
    unknown_shape,
)
from netrun.plan.graph import Shape

__all__ = ["InputShapes", "batched", "brings_data", "by_name", "data_layers", "input_layer", "unknown_shape"]


def top_shapes(spec: Message, path: Path, given: Mapping[str, Shape]) -> list[Shape | None]:
    return list(map(known_shapes(describe_layer(spec, Context(path)), given).get, spec.top))
