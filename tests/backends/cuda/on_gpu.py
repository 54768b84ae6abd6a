"""What the tests of the GPU backend share."""

import numpy as np
import pytest

from netrun.backends.cuda.backend import CudaBackend
from tests.conftest import REAL_GPU
from tests.helpers import assert_close, build, exact, run

on_stand_in = pytest.mark.skipif(REAL_GPU, reason="needs the stand-in's counters or faults")


class Watched(CudaBackend):
    """Records the ops that had no kernel."""

    def __init__(self, precision="float32", options=None):
        super().__init__(0, precision, options)
        self.untuned = set()

    def bind_definition(self, node, arrays):
        self.untuned.add(type(node.op).__name__)
        return super().bind_definition(node, arrays)


def compare(text, untuned=(), runner=run, **options):
    """Both passes against the reference. Returns the net."""
    backend, text = Watched(), "force_backward: true\n" + text
    net, reference = build(text, backend=backend, **options), build(text, backend=exact())
    for seed in range(3):  # graphs are captured in the second pass
        assert_close(runner(net, seed), runner(reference, seed))
    assert backend.untuned <= set(untuned)
    return net


def relative_errors(got, want):
    return {
        name: np.linalg.norm(array - want[name]) / (np.linalg.norm(want[name]) + 1e-3) for name, array in got.items()
    }
