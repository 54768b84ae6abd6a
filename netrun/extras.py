"""The packages of netrun's extras, imported when first needed."""

import importlib
import os
from typing import Any

from netrun.errors import NetrunError

# By module: the package that brings it, and the extra that has the package.
_SOURCES = {
    "imageio": ("scikit-image", "pycaffe"),
    "matplotlib": ("matplotlib", "plot"),
    "mpi4py": ("mpi4py", "mpi"),
    "onnx": ("onnx", "onnx"),
    "onnxruntime": ("onnxruntime", "onnx"),
    "pydot": ("pydot", "pycaffe"),
    "scipy": ("scikit-image", "pycaffe"),
    "skimage": ("scikit-image", "pycaffe"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "torch": ("torch", "torch"),
}


def extra(module: str) -> Any:
    if module == "onnxruntime":  # it reads this as it loads; no later call stops its uploader or its device identifier
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module(module)
    except ImportError:
        package, name = _SOURCES[module.partition(".")[0]]
        raise NetrunError(f"{package} is missing; run `pip install '.[{name}]'` in netrun's source folder") from None
