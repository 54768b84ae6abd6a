"""Gives scripts of Caffe's day the names that NumPy has since removed, such as np.float."""

from typing import Any

_BUILT_IN = {"complex": complex, "float": float, "int": int, "object": object, "str": str, "unicode": str}
_RENAMED = {
    **dict.fromkeys(("Inf", "Infinity", "PINF", "infty"), "inf"),
    **dict.fromkeys(("NAN", "NaN"), "nan"),
    "alltrue": "all",
    "bool8": "bool_",
    "cumproduct": "cumprod",
    "float_": "float64",
    "mat": "asmatrix",
    "product": "prod",
    "round_": "round",
    "row_stack": "vstack",
    "sometrue": "any",
    "string_": "bytes_",
    "trapz": "trapezoid",
}


def restore_names(numpy: Any) -> None:
    names, parse = vars(numpy), numpy.fromstring

    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        return parse(string, dtype, count, sep=sep) if sep else numpy.frombuffer(string, dtype, count).copy()

    renamed = {old: names[new] for old, new in _RENAMED.items() if new in names}
    names.update(_BUILT_IN | renamed | {"asscalar": lambda array: array.item()} | names | {"fromstring": fromstring})
