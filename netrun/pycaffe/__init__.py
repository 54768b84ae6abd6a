"""The parts of Caffe's Python interface that are no core concept. `netrun.alias` gives them their short names."""

from netrun.pycaffe.exports import on_request

_SOLVERS = ("AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "NesterovSolver", "RMSPropSolver", "SGDSolver")
_OWN = ("NCCL", "Net", "Timer", *_SOLVERS)

__all__ = list(_OWN)
__getattr__ = on_request(__name__, " ".join(_OWN) + " OrderedDict caffe izip_longest np six")
