"""Reads the sizes of Convolution's and Pooling's windows, which Caffe and its forks spell in many ways."""

from netrun.errors import require
from netrun.formats.schema import Message

WINDOW_DEFAULTS = {"kernel_size": None, "stride": 1, "pad": 0, "dilation": 1}

# The forks' names for a field, and for its value along the first of a video's three axes.
_SYNONYMS = {
    "kernel_size": ("kernel_sizes", "kernel_shape"),
    "stride": ("strides", "stride_shape"),
    "pad": ("pads", "pad_shape"),
    "dilation": ("hole",),
}
_IN_TIME = {
    "kernel_size": ("kernel_depth", "kernel_l"),
    "stride": ("temporal_stride", "stride_l"),
    "pad": ("temporal_pad", "pad_l"),
}


def per_axis(param: Message, field: str, axes: int, default: int | None) -> tuple[int, ...]:
    """The value of `field`, in whichever form it has, for each axis. Without a default it must be given."""
    given = _sizes_in(param)
    temporal = [name for names in _IN_TIME.values() for name in names if name in given]
    if temporal:
        require(axes == 3, f"{temporal[0]} needs three spatial axes, but the bottom has {axes}")
        first = next((given[name][0] for name in _IN_TIME.get(field, ()) if name in given), default)
        require(first is not None, "kernel_depth is missing")
        values = [first or 0, *_listed(given, field, 2, default)]
    else:
        values = _listed(given, field, axes, default)
    least = int(default != 0)
    require(min(values, default=1) >= least, f"{field} must be at least {least}")
    return tuple(values)


def has_kernel(param: Message) -> bool:
    """Whether the kernel's size is given, in any form."""
    return any(name.startswith("kernel_") for name in _sizes_in(param))


def _sizes_in(param: Message) -> dict[str, list[int]]:
    """The fields that are given and may be sizes, each as a list."""
    values = ((field.name, getattr(value, "dim", value)) for field, value in param.ListFields())
    return {name: [value] if isinstance(value, int) else value for name, value in values}


def _listed(given: dict[str, list[int]], field: str, axes: int, default: int | None) -> list[int]:
    stem = "hole" if field == "dilation" else field.removesuffix("_size")
    pair, both = (f"{stem}_h", f"{stem}_w"), f"{stem}_h and {stem}_w"
    names = [name for name in (field, *_SYNONYMS.get(field, ())) if name in given]
    forms = names + [both] * any(name in given for name in pair)
    require(len(forms) <= 1, f"give either {' or '.join(forms)}, not both")
    if forms == [both]:
        require(axes == 2, f"{both} need two spatial axes, but the bottom has {axes}")
        require(default == 0 or all(name in given for name in pair), f"give both {both}")
        return [given.get(name, [0])[0] for name in pair]
    require(names or default is not None or not axes, f"{field} is missing")
    values = list(given[names[0]]) if names else [default or 0]
    require(len(values) in (1, axes), f"give {field} once, or once for each of the {axes} spatial axes")
    return values * axes if len(values) == 1 else values
