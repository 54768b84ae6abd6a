"""`netrun.dnn` gives the names, shapes and numbers that were recorded from OpenCV 4.14."""

import numpy as np
import pytest

from netrun import dnn
from tests.dnn.cases import CASES, RECORDED, results


@pytest.mark.parametrize("name", CASES)
def test_every_layer_gives_what_it_did_in_opencv(name):
    with np.load(RECORDED) as file:
        recorded = {key: file[key] for key in file if key.startswith(f"{name}:")}
    found = results(dnn, name)
    assert found.keys() == recorded.keys()
    for key, want in recorded.items():
        if want.dtype.kind == "f":
            np.testing.assert_allclose(found[key], want, rtol=1e-4, atol=1e-5, err_msg=key, strict=True)
        else:
            np.testing.assert_array_equal(found[key], want, key, strict=True)
