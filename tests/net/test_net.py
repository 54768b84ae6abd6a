from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from tests.helpers import assert_close, build, conv, dense, exact, in_place, layer, norm, pool, run, source, weights

BODY = (
    conv("x", "a", 4) + norm("a") + in_place("ReLU", "a") + pool("a", "p", "global_pooling: true") + dense("p", "y", 3)
)
NET = "force_backward: true\n" + source("x", 2, 3, 6, 6) + BODY
X = np.random.default_rng(0).standard_normal((2, 3, 6, 6)).astype("f")


def test_held_arrays_follow_the_net_in_both_directions():
    net = build(source("x", 2, 3, 6, 6) + conv("x", "y", 4))
    x, y, filters = net.blobs["x"].data[1], net.blobs["y"].data[1, 2], net.params["y"][0].data[2]
    net.params["y"][1].data[...] = 0
    for value in 1, 2, 3:
        x[...] = filters[...] = value
        net.forward()
        np.testing.assert_allclose(y, 27 * value**2, 1e-5)
    assert all(blob.data.flags.c_contiguous for blob in [*net.blobs.values(), *net.params["y"]])


def test_untouched_blobs_are_not_copied():
    net = build(NET)
    net.blobs["a"].data.sum()
    net.forward()
    assert net.blobs["a"].values.mirror is None


def test_reshaping_keeps_the_other_inputs_and_reuses_plans():
    net = build(NET + source("z", 3) + layer("TanH", "z", "t"), netrun.TEST)
    net.blobs["z"].data[...] = 1
    net.blobs["x"].data[...] = X
    first, program = net.forward()["y"].copy(), net.executor.programs()[0]
    net.blobs["x"].reshape(1, 3, 5, 4)
    net.reshape()
    assert net.blobs["a"].shape == (1, 4, 3, 2)
    np.testing.assert_allclose(net.forward()["t"], np.tanh(1), 1e-6)
    net.blobs["x"].reshape(*X.shape)
    net.blobs["x"].data[...] = X
    np.testing.assert_array_equal(net.forward()["y"], first)
    assert net.executor.programs()[0] is program


def test_a_refused_shape_can_be_put_right():
    net = build(NET)
    net.blobs["x"].reshape(2, 5, 6, 6)
    with pytest.raises(
        NetrunError, match="layer 'a': its weights are 4 x 3 x 3 x 3, but the new input would need 4 x 5"
    ):
        net.forward()
    net.blobs["x"].reshape(7, 3, 6, 6)
    assert net.forward()["y"].shape == (7, 3)


def test_an_edit_between_partial_passes_counts():
    net = build(NET)
    net.forward(x=X)
    net.blobs["a"].data[...] = 2
    matrix, bias = (blob.data for blob in net.params["y"])
    np.testing.assert_allclose(net.forward(start="p")["y"], [2 * matrix.sum(1) + bias] * 2, atol=1e-6)


def test_a_pass_can_stop_inside_an_in_place_chain():
    net = build(NET)
    assert net.forward(x=X, end="a_BatchNorm")["a"].std((0, 2, 3)) == pytest.approx(1, rel=1e-3)


def test_backward_from_an_inner_blob():
    def dream(backend):
        net = build(NET, backend=backend)
        net.forward(x=X, end="a_ReLU")
        net.blobs["a"].diff[...] = net.blobs["a"].data ** 2
        return net.backward(start="a_ReLU")

    assert dream(None)["x"].any()
    assert_close(dream(None), dream(exact()))


def test_blobs_computed_earlier_survive_reshaping_another_input():
    net = build(
        source("x", 2, 3)
        + source("z", 1, 3)
        + layer("TanH", "x", "a")
        + layer("Concat", "a z", "y", "concat_param { axis: 0 }")
    )
    net.forward(x=np.ones((2, 3)), z=np.zeros((1, 3)))
    net.blobs["z"].reshape(50, 3)
    np.testing.assert_allclose(net.forward(start="y")["y"][:2], np.tanh(1), 1e-6)


def test_backward_twice_doubles_the_parameters_diffs():
    net = build(NET)
    once = run(net)
    net.backward()
    np.testing.assert_allclose(net.params["a"][0].diff, 2 * once["a/0.diff"], 1e-5, 1e-6)
    np.testing.assert_array_equal(net.blobs["x"].diff, once["x.diff"])


def test_forward_returns_the_loss_weight_in_diff_and_counts_an_unnamed_loss():
    net = build(source("x", 2, 4) + source("label", 2) + layer("SoftmaxWithLoss", "x label", "loss", "loss_weight: 3"))
    assert net.blobs["loss"].diff == 3
    assert net.blob_loss_weights == {"x": 0, "label": 0, "loss": 3}


def test_keep_says_what_it_gave_up():
    net = build(NET, keep=["p"])
    net.forward()
    assert net.blobs["p"].data.shape == (2, 4, 1, 1)
    with pytest.raises(NetrunError, match="blob 'a' is not stored"):
        net.blobs["a"].data.sum()
    with pytest.raises(NetrunError, match="only run whole passes"):
        net.forward(end="p")
    net.backward()
    with pytest.raises(NetrunError, match="needs a forward pass"):
        net.backward()


def test_save_and_load_in_either_argument_order():
    net = build(NET)
    net.forward(x=X)
    net.save("w.caffemodel")
    for arguments in (netrun.TEST, "w.caffemodel"), ("w.caffemodel", netrun.TEST):
        assert_close(weights(netrun.Net("net.prototxt", *arguments)), weights(net), 0, 0)
    assert sorted(path.name for path in Path().iterdir()) == ["net.prototxt", "w.caffemodel"]


def test_weights_that_do_not_fit(logged):
    build(NET, seed=2).save("w.caffemodel")
    build(NET.replace('name: "a_Scale"', 'name: "a/Scale"'), weights="w.caffemodel")
    assert "The layer 'a/Scale' is not in w.caffemodel; did you mean 'a_Scale'?" in logged.text
    with pytest.raises(NetrunError, match="weights for none of the layers"):
        build(source("x", 2, 3) + dense("x", "other", 2), weights="w.caffemodel")
    net = build(NET.replace("num_output: 3", "num_output: 5"))
    before = weights(net)
    with pytest.raises(
        NetrunError, match=r"layer 'y': its blobs are \(5 x 4, 5\), but those in w.caffemodel are \(3 x 4, 3\)"
    ):
        net.copy_from("w.caffemodel")
    assert_close(weights(net), before, 0, 0)


def test_shared_weights_are_the_same_storage():
    first, second = build(NET), build(NET, seed=2)
    second.forward(x=X)
    second.share_with(first)
    first.params["a"][0].data[...] *= -1
    np.testing.assert_array_equal(second.forward(x=X)["y"], first.forward(x=X)["y"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.forward(x=X[:1]), "blob 'x' is 2 x 3 x 6 x 6, but its array is 1 x 3 x 6 x 6"),
        (lambda net: net.forward(data=X), r"expected arrays for \['x'\]"),
        (lambda net: net.forward(end="a_relu"), "no layer 'a_relu'; did you mean 'a_ReLU'"),
        (lambda net: net.forward(blobs=["q"]), "no blob 'q'"),
        (lambda net: net.params["y"][0].reshape(1) or net.forward(), "has been made 1, but the definition needs 3 x 4"),
        (
            lambda net: net.save("nowhere/w.caffemodel"),
            "cannot write nowhere.w.caffemodel: (No such file|Path not found)",
        ),
    ],
)
def test_misuse(call, message):
    with pytest.raises(NetrunError, match=message):
        call(build(NET))


def test_an_empty_batch():
    net = build("force_backward: true\n" + source("x", 0, 3, 6, 6) + conv("x", "a", 2) + dense("a", "y", 3))
    assert net.forward()["y"].shape == (0, 3)
    net.backward()
    assert not net.params["a"][0].diff.any()


def test_set_random_seed_makes_nets_repeatable():
    def first_weights():
        netrun.set_random_seed(5)
        return [build(NET, seed=None).params["y"][0].data.tobytes() for _ in range(2)]

    assert first_weights() == first_weights()
    assert len(set(first_weights())) == 2


def test_a_layer_that_changes_a_blobs_shape_in_place():
    start = "force_backward: true\n" + source("x", 2, 3, 6, 6) + conv("x", "y", 4)
    net, apart = (
        build(start + in_place("Pooling", "y", "pooling_param { kernel_size: 2 }")),
        build(start + pool("y", "z", "kernel_size: 2")),
    )
    for seed in 0, 1:
        got, want = run(net, seed), run(apart, seed)
        assert_close({"x.diff": got["x.diff"], "z.data": got["y.data"], "z.diff": got["y.diff"]}, want)
