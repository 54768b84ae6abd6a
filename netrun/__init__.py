"""Train and test networks written in Caffe's prototxt. Names are pycaffe's, and load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from netrun import alias

if TYPE_CHECKING:
    from netrun.backends import set_device as set_device
    from netrun.backends import set_mode_cpu as set_mode_cpu
    from netrun.backends import set_mode_gpu as set_mode_gpu
    from netrun.backends import set_precision as set_precision
    from netrun.backends import set_threads as set_threads
    from netrun.errors import NetrunError as NetrunError
    from netrun.layer_types.on_host.python import Layer as Layer
    from netrun.net import Blob as Blob
    from netrun.net import Net as Net
    from netrun.pycaffe import coord_map as coord_map
    from netrun.pycaffe import draw as draw
    from netrun.pycaffe import io as io
    from netrun.pycaffe import proto as proto
    from netrun.pycaffe.classifier import Classifier as Classifier
    from netrun.pycaffe.detector import Detector as Detector
    from netrun.pycaffe.functions import init_log as init_log
    from netrun.pycaffe.functions import layer_type_list as layer_type_list
    from netrun.pycaffe.functions import log as log
    from netrun.pycaffe.module import Module as Module
    from netrun.pycaffe.net_spec import NetSpec as NetSpec
    from netrun.pycaffe.net_spec import layers as layers
    from netrun.pycaffe.net_spec import params as params
    from netrun.pycaffe.net_spec import to_proto as to_proto
    from netrun.pycaffe.ranks import NCCL as NCCL
    from netrun.pycaffe.ranks import Timer as Timer
    from netrun.pycaffe.ranks import has_nccl as has_nccl
    from netrun.pycaffe.ranks import set_multiprocess as set_multiprocess
    from netrun.pycaffe.ranks import set_solver_count as set_solver_count
    from netrun.pycaffe.ranks import set_solver_rank as set_solver_rank
    from netrun.pycaffe.ranks import solver_count as solver_count
    from netrun.pycaffe.ranks import solver_rank as solver_rank
    from netrun.randomness import set_random_seed as set_random_seed
    from netrun.solver import AdaDeltaSolver as AdaDeltaSolver
    from netrun.solver import AdaGradSolver as AdaGradSolver
    from netrun.solver import AdamSolver as AdamSolver
    from netrun.solver import NesterovSolver as NesterovSolver
    from netrun.solver import RMSPropSolver as RMSPropSolver
    from netrun.solver import SGDSolver as SGDSolver
    from netrun.solver import Solver as Solver
    from netrun.solver import get_solver as get_solver

__version__ = "0.1.0"

TRAIN, TEST = 0, 1

_HOMES = {
    "AdaDeltaSolver": "solver",
    "AdaGradSolver": "solver",
    "AdamSolver": "solver",
    "Blob": "net",
    "Classifier": "pycaffe.classifier",
    "Detector": "pycaffe.detector",
    "Layer": "layer_types.on_host.python",
    "Module": "pycaffe.module",
    "NCCL": "pycaffe.ranks",
    "NesterovSolver": "solver",
    "Net": "net",
    "NetSpec": "pycaffe.net_spec",
    "NetrunError": "errors",
    "RMSPropSolver": "solver",
    "SGDSolver": "solver",
    "Solver": "solver",
    "Timer": "pycaffe.ranks",
    "get_solver": "solver",
    "has_nccl": "pycaffe.ranks",
    "init_log": "pycaffe.functions",
    "layer_type_list": "pycaffe.functions",
    "layers": "pycaffe.net_spec",
    "log": "pycaffe.functions",
    "params": "pycaffe.net_spec",
    "set_device": "backends",
    "set_mode_cpu": "backends",
    "set_mode_gpu": "backends",
    "set_multiprocess": "pycaffe.ranks",
    "set_precision": "backends",
    "set_random_seed": "randomness",
    "set_solver_count": "pycaffe.ranks",
    "set_solver_rank": "pycaffe.ranks",
    "set_threads": "backends",
    "solver_count": "pycaffe.ranks",
    "solver_rank": "pycaffe.ranks",
    "to_proto": "pycaffe.net_spec",
}

if not TYPE_CHECKING:  # mypy cannot read a computed list
    __all__ = ["TEST", "TRAIN", "classifier", "detector", "io", "net_spec", "proto", "pycaffe", *_HOMES]

alias.serve(__name__)


def __getattr__(name: str) -> Any:
    if name in (*alias.PYCAFFE_MODULES, "pycaffe"):
        return importlib.import_module(f"netrun.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'netrun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"netrun.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *alias.PYCAFFE_MODULES, "pycaffe"})
