"""The packages of the `pycaffe` extra, imported when first needed."""

import importlib
from typing import Any

from netrun.errors import NetrunError


def extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = "pydot" if module == "pydot" else "scikit-image"  # which brings imageio and SciPy
        raise NetrunError(f"{package} is missing; run `pip install '.[pycaffe]'` in netrun's source folder") from None
