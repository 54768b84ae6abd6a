"""Gives scripts of Caffe's day the names that NumPy has since removed, such as np.float."""

import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec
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


def restore_names() -> None:
    """Put the names back now, or when the script imports NumPy: it may first want to set NumPy's threads."""
    if "numpy" in sys.modules:
        _restore(sys.modules["numpy"])
    else:
        sys.meta_path.insert(0, _Waiter())


class _Waiter:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "numpy":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # this may be only a search, with the import still to come
        if spec:
            spec.loader.exec_module = functools.partial(_load, spec.loader.exec_module)
        return spec


def _load(execute: Any, numpy: Any) -> None:
    execute(numpy)
    _restore(numpy)


def _restore(numpy: Any) -> None:
    names, parse = vars(numpy), numpy.fromstring

    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
        return parse(string, dtype, count, sep=sep) if sep else numpy.frombuffer(string, dtype, count).copy()

    renamed = {old: names[new] for old, new in _RENAMED.items() if new in names}
    names.update(_BUILT_IN | renamed | {"asscalar": lambda array: array.item()} | names | {"fromstring": fromstring})
