"""What scripts take from Caffe's compiled module."""

import logging

from netrun import logs
from netrun.backends import set_device, set_mode_cpu, set_mode_gpu
from netrun.formats.schema import LayerParameter, SolverParameter
from netrun.layer_types import LayerType
from netrun.layer_types.on_host.python import BlobVec, Layer
from netrun.net import Blob, Net
from netrun.pycaffe.ranks import (
    NCCL,
    Timer,
    has_nccl,
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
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
from netrun.version import __version__

__all__ = [
    "NCCL",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "BlobVec",
    "BoolVec",
    "DtypeVec",
    "IntVec",
    "Layer",
    "LayerParameter",
    "LayerVec",
    "NesterovSolver",
    "Net",
    "NetVec",
    "RMSPropSolver",
    "RawBlobVec",
    "SGDSolver",
    "Solver",
    "SolverParameter",
    "StringVec",
    "Timer",
    "__version__",
    "get_solver",
    "has_nccl",
    "init_log",
    "layer_type_list",
    "log",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
]

# Where pycaffe has one of C++'s vectors, netrun has a list.
BoolVec = DtypeVec = IntVec = LayerVec = NetVec = RawBlobVec = StringVec = list


def layer_type_list() -> list[str]:
    return sorted(LayerType.types)


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Log only from glog's `level` up: 0 for everything, 1 for warnings, 2 for errors. It goes to standard error."""
    if level is not None:
        logs.log.setLevel(logging.INFO + 10 * level)


def log(text: str) -> None:
    logs.log.info("%s", text)
