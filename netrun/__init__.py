"""Train and test networks written in Caffe's prototxt. Names are pycaffe's, and load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from netrun import alias
from netrun.version import __version__ as __version__

if TYPE_CHECKING:
    from netrun.backends import set_precision as set_precision
    from netrun.backends import set_threads as set_threads
    from netrun.errors import NetrunError as NetrunError
    from netrun.pycaffe import coord_map as coord_map
    from netrun.pycaffe import draw as draw
    from netrun.pycaffe import io as io
    from netrun.pycaffe import proto as proto
    from netrun.pycaffe._caffe import *  # noqa: F403
    from netrun.pycaffe.classifier import Classifier as Classifier
    from netrun.pycaffe.detector import Detector as Detector
    from netrun.pycaffe.module import Module as Module
    from netrun.pycaffe.net_spec import NetSpec as NetSpec
    from netrun.pycaffe.net_spec import layers as layers
    from netrun.pycaffe.net_spec import params as params
    from netrun.pycaffe.net_spec import to_proto as to_proto
    from netrun.solver import AdamWSolver as AdamWSolver
    from netrun.workflows.finetune import finetune as finetune

TRAIN, TEST = 0, 1

_EXPORTS = {
    "backends": "set_device set_mode_cpu set_mode_gpu set_precision set_threads",
    "errors": "NetrunError",
    "layer_types.on_host.python": "Layer",
    "net": "Blob Net",
    "pycaffe._caffe": "init_log layer_type_list log",
    "pycaffe.classifier": "Classifier",
    "pycaffe.detector": "Detector",
    "pycaffe.module": "Module",
    "pycaffe.net_spec": "NetSpec layers params to_proto",
    "pycaffe.ranks": "NCCL Timer has_nccl set_multiprocess set_solver_count set_solver_rank solver_count solver_rank",
    "randomness": "set_random_seed",
    "solver": "AdaDeltaSolver AdaGradSolver AdamSolver AdamWSolver NesterovSolver RMSPropSolver SGDSolver "
    "Solver get_solver",
    "workflows.finetune": "finetune",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:  # mypy cannot read a computed list
    __all__ = ["TEST", "TRAIN", "classifier", "detector", "io", "net_spec", "proto", "pycaffe", *_HOMES]  # noqa: F405

alias.serve(__name__)


def __getattr__(name: str) -> Any:
    if name in (*alias.PYCAFFE_MODULES, "pycaffe"):
        return importlib.import_module(f"netrun.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'netrun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"netrun.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *alias.PYCAFFE_MODULES, "pycaffe"})
