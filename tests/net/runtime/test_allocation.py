"""A test net allocates neither the weights that it shares nor, until a backward pass, gradients."""

import numpy as np

import netrun
from netrun.backends import Backend
from tests.helpers import build, dense, layer, source

BODY = source("x", 1, 500) + dense("x", "h", 500)
NET = BODY + dense("h", "y", 1) + layer("Reduction", "y", "loss", "loss_weight: 1")
WEIGHTS = 4 * 500 * 500  # bytes


class Counting(Backend):
    allocated = 0

    def allocate(self, size):
        self.allocated += size
        return super().allocate(size)


def test_gradients_get_memory_in_the_first_backward_pass_and_keep_what_python_wrote():
    net, x = build(NET, netrun.TEST, backend=(backend := Counting())), np.ones((1, 500))
    held = net.params["y"][1].diff
    held[...], net.params["h"][1].diff[...] = 2, 3
    net.forward(x=x)
    assert backend.allocated < 1.1 * WEIGHTS and not net.params["h"][0].diff.any()
    net.backward()
    assert 2 * WEIGHTS < backend.allocated < 2.1 * WEIGHTS and held == 3
    np.testing.assert_allclose(net.params["h"][1].diff, 3 + net.params["y"][0].data[0], rtol=1e-6)
    net.clear_param_diffs()
    assert held == 0


def test_shared_weights_are_stored_once_and_can_be_given_back():
    trained, x = build(BODY, backend=Backend()), np.ones((1, 500))
    net = build(NET, netrun.TEST, share=trained, backend=(backend := Counting()))
    np.testing.assert_allclose(net.forward(["h"], x=x)["h"], trained.forward(x=x)["h"], rtol=1e-6)
    assert backend.allocated < 0.1 * WEIGHTS and net.params["y"][0].data.any()
    before, other = trained.params["h"][1].data.copy(), build(BODY, backend=Backend(np.float64))
    other.params["h"][1].data[...] = 100
    net.params["h"][1] = other.params["h"][1]
    assert net.forward(["h"], x=x)["h"].min() > 90
    np.testing.assert_equal(trained.params["h"][1].data, before)


def test_weights_written_in_a_definition_never_reach_the_net_that_lends_its_own():
    text = source("x", 1, 1) + dense("x", "y", 1, "bias_term: false", "blobs { shape { dim: [1, 1] } data: 5 }")
    trained = build(text)
    trained.params["y"][0].data[...] = 7
    assert build(text, netrun.TEST, share=trained).params["y"][0].data == 7
