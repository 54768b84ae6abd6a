"""What scripts take from Caffe's compiled module."""

import logging

from netrun import __version__
from netrun.backends import set_device, set_mode_cpu, set_mode_gpu
from netrun.layer_types import LayerType
from netrun.layer_types.python import BlobVec, Layer
from netrun.logs import log
from netrun.net import Blob, Net
from netrun.randomness import set_random_seed
from netrun.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)

__all__ = [
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "BlobVec",
    "Layer",
    "NesterovSolver",
    "Net",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "__version__",
    "get_solver",
    "init_log",
    "layer_type_list",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
]


def layer_type_list() -> list[str]:
    return sorted(LayerType.types)


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Log only from glog's `level` up: 0 for everything, 1 for warnings, 2 for errors. It goes to standard error."""
    if level is not None:
        log.setLevel(logging.INFO + 10 * level)
