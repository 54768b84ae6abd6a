"""Train and test networks written in Caffe's prototxt. Names are pycaffe's, and load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netrun.backends import set_device as set_device
    from netrun.backends import set_mode_cpu as set_mode_cpu
    from netrun.backends import set_mode_gpu as set_mode_gpu
    from netrun.backends import set_precision as set_precision
    from netrun.backends import set_threads as set_threads
    from netrun.errors import NetrunError as NetrunError
    from netrun.net import Blob as Blob
    from netrun.net import Net as Net
    from netrun.randomness import set_random_seed as set_random_seed
    from netrun.solver import SGDSolver as SGDSolver
    from netrun.solver import get_solver as get_solver

__version__ = "0.1.0"

TRAIN, TEST = 0, 1

_HOMES = {
    "Blob": "net",
    "Net": "net",
    "NetrunError": "errors",
    "SGDSolver": "solver",
    "get_solver": "solver",
    "set_device": "backends",
    "set_mode_cpu": "backends",
    "set_mode_gpu": "backends",
    "set_precision": "backends",
    "set_random_seed": "randomness",
    "set_threads": "backends",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'netrun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"netrun.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
