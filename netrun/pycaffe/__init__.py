"""The parts of Caffe's Python interface that are no core concept. `netrun.alias` gives them their short names."""

from netrun.pycaffe.exports import on_request

_SOLVERS = ("AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "NesterovSolver", "RMSPropSolver", "SGDSolver")
_OWN = ("NCCL", "Net", "Timer", *_SOLVERS)
# pycaffe defines each of these members of Net as a function, such as `_Net_forward`.
_MEMBERS = (
    "backward batch blob_loss_weights blobs forward forward_all forward_backward_all inputs layer_dict outputs params "
    "set_input_arrays"
)
_OTHERS = ("OrderedDict caffe izip_longest np six", *(f"_Net_{name}" for name in _MEMBERS.split()))

__all__ = list(_OWN)
__getattr__ = on_request(__name__, " ".join(_OWN + _OTHERS))
