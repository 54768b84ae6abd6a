import numpy as np
import pytest

import netrun

RANDOM = np.random.default_rng(0)


@pytest.fixture(params=["cpu", 0])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("gpu")
    return request.param


def host(array):
    return array.get() if hasattr(array, "get") else array


def test_both_passes_at_changing_batch_sizes(device):
    dense = netrun.Module("InnerProduct", device=device, num_output=3).build((4, 5))
    w, b = dense.params[0], dense.params[1] = RANDOM.standard_normal((3, 5), "f"), np.float32([1, 2, 3])
    earlier = []
    for count in 4, 4, 7, 4, 4:
        x, dy = RANDOM.standard_normal((count, 5)), RANDOM.standard_normal((count, 3))
        earlier += (dense.forward(x), x @ w.T + b), (dense.backward(dy), dy @ w)
        np.testing.assert_allclose(host(dense.grads[0]), dy.T @ x, atol=1e-5)
        np.testing.assert_allclose(host(dense.grads[1]), dy.sum(0), atol=1e-5)
    for got, want in earlier:
        assert hasattr(got, "get") == (device != "cpu")
        np.testing.assert_allclose(host(got), want, atol=1e-5)


def test_parameters_change_in_place_and_modules_feed_each_other(device):
    conv = netrun.Module("Convolution", device=device, num_output=2, kernel_size=2, weight_filler={"value": 1})
    relu, x = netrun.Module("ReLU", device=device), np.ones((1, 3, 2, 2))
    assert host(relu(conv(x))).ravel().tolist() == [12, 12]
    held = conv.params[0]
    for want in 11, 10:
        held[1, 2, 0, 1] -= 1
        assert host(relu(conv(x))).ravel().tolist() == [12, want]
    assert host(conv.backward(relu.backward(np.ones((1, 2, 1, 1)))))[0, 2].tolist() == [[2, 0], [2, 2]]


def test_a_loss_and_several_outputs(device):
    loss = netrun.Module("SoftmaxWithLoss", device=device)
    assert float(loss(np.zeros((2, 2)), np.array([0, 1]))) == pytest.approx(np.log(2))
    assert host(loss.backward()[0]).tolist() == [[-0.25, 0.25], [0.25, -0.25]]
    with pytest.raises(netrun.NetrunError, match="has the label 2, but the classes are 0 to 1"):
        loss(np.zeros((2, 2)), np.array([0, 2]))
    halves = netrun.Module("Slice", device=device, ntop=2)
    assert host(halves.backward(*halves([[1, 2]])[::-1])).tolist() == [[2, 1]]


def test_a_layer_of_ones_own(device):
    class Times(netrun.Layer):
        slope = 1

        def setup(self, bottom, top):
            self.blobs.add_blob(1)

        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

        def forward(self, bottom, top):
            top[0].data[...] = bottom[0].data * self.blobs[0].data

        def backward(self, top, propagate_down, bottom):
            self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum()
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data * self.slope

    times, x = netrun.Module(Times, device=device).build((2,)), np.float32([1, 2])
    for gain in 3, 4:
        times.params[0] = np.float32([gain])
        assert host(times(x)).tolist() == host(times.backward(x)).tolist() == [gain, 2 * gain]
        assert host(times.grads[0]).tolist() == [5]
    times.check_gradients(x)
    Times.slope = 2
    with pytest.raises(netrun.NetrunError, match=r"Times, bottom 'input 0': at \[.\], the backward pass gives"):
        times.check_gradients(x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.params.__setitem__(1, np.zeros(3)), "is 3 of float32, not 3 of float64"),
        (lambda m: m.params.__setitem__(0, np.zeros((5, 3), "f")), "is 3 x 5 of float32, not 5 x 3 of float32"),
        (lambda m: m.params.__setitem__(1, [1, 2, 3]), "not 3 of list"),
        (lambda m: m.backward(np.zeros((4, 3))), "needs a forward pass"),
        (lambda m: m.backward(m(np.zeros((4, 5)))[0]), r"shapes, \[\(4, 3\)\], but got \[\(3,\)\]"),
        (lambda m: m(np.zeros((4, 6))), "its weights are 3 x 5, but the new input would need 3 x 6"),
        (lambda m: netrun.Module("Relu"), "did you mean 'ReLU'"),
        (lambda m: netrun.Module("InnerProduct", num_outputs=3), "did you mean 'num_output'"),
        (lambda m: netrun.Module("InnerProduct", num_output=3).params, "call forward, or build"),
        (lambda m: netrun.Module("ReLU", device="cuda"), "'cpu' or a GPU's number"),
    ],
)
def test_mistakes(mistake, message):
    dense = netrun.Module("InnerProduct", num_output=3).build((4, 5))
    with pytest.raises(netrun.NetrunError, match=message):
        mistake(dense)
    assert dense(np.zeros((2, 5))).shape == (2, 3)
