"""Reads the sizes that Convolution and Pooling can each be given in two ways."""

from netrun.errors import require
from netrun.formats.schema import Message
from netrun.plan.graph import Shape


def per_axis(param: Message, field: str, axes: int, default: int | None) -> Shape:
    """The value of `field`, or of its _h and _w forms, for each axis. Without a default it must be given."""
    stem, given = field.removesuffix("_size"), getattr(param, field)
    values = list(given) if not isinstance(given, int) else [given] * param.HasField(field)
    pair = [name for name in (f"{stem}_h", f"{stem}_w") if name in param.DESCRIPTOR.fields_by_name]
    if any(map(param.HasField, pair)):
        both = f"{pair[0]} and {pair[1]}"
        require(not values, f"give either {field} or {both}, not both")
        require(axes == 2, f"{both} need two spatial axes, but the bottom has {axes}")
        require(default == 0 or all(map(param.HasField, pair)), f"give both {both}")
        values = [getattr(param, name) for name in pair]
    if not values:
        require(default is not None or not axes, f"{field} is missing")
        values = [default]
    require(len(values) in (1, axes), f"give {field} once, or once for each of the {axes} spatial axes")
    require(default == 0 or 0 not in values, f"{field} must be at least 1")
    return tuple(values * axes if len(values) == 1 else values)
