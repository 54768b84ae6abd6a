"""A blob is one piece of memory, which the script, Python layers and the net all see. The values are Caffe's."""

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from tests.helpers import assert_close, build, conv, dense, exact, in_place, layer, norm, pool, run, source, write

pytestmark = pytest.mark.usefixtures("anywhere")
FORCED = "force_backward: true\n"


@pytest.fixture(params=["cpu", "gpu"])
def anywhere(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
        netrun.set_mode_gpu()


def python(kind, bottoms, top, extra="", name=None):
    return layer(
        "Python", bottoms, top, f'{extra} python_param {{ module: "{kind.__module__}" layer: "{kind.__name__}" }}', name
    )


def linear(bottom, top, weight, extra=""):
    options = f"inner_product_param {{ num_output: 1 bias_term: false weight_filler {{ value: {weight} }} }}"
    return layer("InnerProduct", bottom, top, f"{extra} {options}")


def times(bottom, top, factor, extra=""):
    return layer("Power", bottom, top, f"{extra} power_param {{ scale: {factor} }}", name=f"{top} times {factor}")


def constant(top, value, *shape):
    options = f"dummy_data_param {{ shape {{ dim: {list(shape)} }} data_filler {{ value: {value} }} }}"
    return layer("DummyData", "", top, options)


def solver_of(text, rate=0.25):
    return netrun.get_solver(write("solver.prototxt", f'base_lr: {rate} lr_policy: "fixed" net_param {{ {text} }}'))


class Holder(netrun.Layer):
    def __init__(self, definition):
        super().__init__(definition)
        self.given_name = definition.name

    def setup(self, bottom, top):
        self.top = top[0]
        top[0].reshape(1, 3)

    def forward(self, bottom, top):
        pass


class HalfSquare(netrun.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[0] = np.sum(bottom[0].data ** 2) / 2
        bottom[0].diff[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] *= top[0].diff[0]


class Fold(netrun.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1, 2, 2)

    def forward(self, bottom, top):
        pass

    def backward(self, top, propagate_down, bottom):
        bottom[0].reshape(1, 4)


class Exp(netrun.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = np.exp(bottom[0].data)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * top[0].data


class Meddler(netrun.Layer):
    """Changes its bottom, and a later layer's weights."""

    def forward(self, bottom, top):
        bottom[0].data[...] += 1
        self.net.params["y"][0].data[...] *= 2


def test_a_python_layer_has_the_nets_own_blobs():
    net = build(python(Holder, "", "x") + times("x", "y", 2), netrun.TEST)
    holder = net.layers[0]
    assert holder.top is net.blobs["x"]
    assert (holder.given_name, holder.phase, str(holder.phase), f"{holder.phase:d}") == ("x", 1, "TEST", "1")
    for row in [1, 2, 3], [4, 5, 6]:
        net.blobs["x"].data[...] = row
        for _ in range(2):
            assert (net.forward()["y"] / 2).tolist() == [row]


@pytest.mark.parametrize("readers", [1, 2])
def test_a_gradient_that_is_stored_in_forward_lasts_until_backward(readers):
    losses = "".join(python(HalfSquare, "fc", f"loss{n}", f"loss_weight: {1 / readers}") for n in range(readers))
    solver = solver_of(constant("x", 1, 1, 1) + linear("x", "fc", 2) + losses)
    solver.step(2)
    assert solver.net.params["fc"][0].data == 2 * 0.75**2


def test_a_python_layer_reshapes_in_place():
    text = FORCED + source("x", 1, 4) + times("x", "y", 1) + python(Fold, "y", "y", name="fold")
    net = build(text + layer("Reduction", "y", "sums", "reduction_param { axis: 2 }"), netrun.TEST)
    for _ in range(2):
        assert net.forward(x=[[1, 2, 3, 4]])["sums"].tolist() == [[3, 7]]
        assert net.backward(sums=[[1, 5]])["x"].tolist() == [[1, 1, 5, 5]]
        assert net.blobs["y"].diff.shape == (1, 4)


@pytest.mark.parametrize("top", ["a", "e"])
def test_later_layers_in_place_do_not_spoil_a_python_layers_gradient(top):
    start, end = FORCED + source("x", 2, 3) + layer("Sigmoid", "x", "a"), in_place("TanH", top) + dense(top, "y", 2)
    net, reference = (
        build(start + middle + end) for middle in (python(Exp, "a", top, name="e"), layer("Exp", "a", top, name="e"))
    )
    for seed in range(2):
        assert_close(run(net, seed), run(reference, seed))


def test_a_python_layers_writes_reach_the_rest_of_the_pass():
    text = source("x", 1, 2, 2, 2) + times("x", "a", 2) + python(Meddler, "a", "", name="m")
    net = build(
        text + layer("Convolution", "a", "y", "convolution_param { num_output: 1 kernel_size: 2 }"), netrun.TEST
    )
    net.layer_dict["m"].net, net.params["y"][0].data[...] = net, 1
    assert [net.forward(x=np.ones((1, 2, 2, 2)))["y"].item() for _ in range(2)] == [48, 96]


@pytest.mark.parametrize("follower", [times("d", "d", 2), python(Exp, "d", "d", name="e")])
def test_a_constant_is_made_anew_for_layers_in_place_until_it_is_written_to(follower):
    net = build(constant("d", 1, 4) + follower, netrun.TEST)
    first = net.forward()["d"].copy()
    held = [net.forward()["d"] for _ in range(2)]
    np.testing.assert_array_equal(held, [first, first])
    net.blobs["d"].data[...] = 0
    assert net.forward()["d"][0] == ("Python" in follower)


def test_reshaping_keeps_the_values_unless_there_are_more_than_ever():
    blob = build(source("x", 2, 3)).blobs["x"]
    held = blob.data
    held.flat = range(6)
    blob.reshape(2, 2)
    assert blob.data.tolist() == [[0, 1], [2, 3]]
    blob.reshape(6)
    held[1, 2] = 9
    assert blob.data.tolist() == [0, 1, 2, 3, 4, 9]
    blob.reshape(7)
    assert blob.data.tolist() == blob.diff.tolist() == [0] * 7


def test_a_blob_assigned_within_a_net_is_shared_and_learns_from_both_layers():
    text = constant("x", 1, 1, 1) + linear("x", "old", 3, "loss_weight: 1") + linear("x", "new", 0, "loss_weight: 2")
    solver = solver_of(text)
    net = solver.net
    net.forward()
    net.params["new"][0] = net.params["old"][0]
    assert net.forward()["new"] == 3
    solver.step(1)
    assert net.layers[-1].blobs[0] is net.params["old"][0]
    for save in net.save, net.save_hdf5:
        save("w")
        assert [blobs[0].data for blobs in build(text, weights="w").params.values()] == [2.25, 2.25]


def test_a_blob_of_another_net_is_shared_and_can_be_taken_out_again():
    net, other = (build(constant("x", 1, 1, 1) + linear("x", "y", weight), netrun.TEST) for weight in (2, 5))
    own = net.params["y"][0]
    net.params["y"][0] = other.params["y"][0]
    assert net.forward()["y"] == 5
    other.params["y"][0].data[...] = 7
    assert net.forward()["y"] == 7
    net.params["y"][0] = own
    assert [net.forward()["y"].item(), other.forward()["y"].item()] == [2, 7]


def test_weights_can_be_pruned_and_saved():
    wide, narrow = (source("x", 1, 2, 3, 3) + conv("x", "c", count, "kernel_size: 2") for count in (3, 2))
    net, x = build(wide, netrun.TEST), np.ones((1, 2, 3, 3))
    whole, kept = net.forward(x=x)["c"].copy(), [blob.data.copy() for blob in net.params["c"]]
    for blob, values in zip(net.params["c"], kept, strict=True):
        blob.reshape(2, *blob.shape[1:])
        np.testing.assert_array_equal(blob.data, values[:2])
        blob.data[...] = values[1:]
    net.save("w")
    assert_close(build(narrow, netrun.TEST, weights="w").forward(x=x), {"c": whole[:, 1:]})
    with pytest.raises(NetrunError, match="layer 'c': its blob 0 has been made 2 x 2 x 2 x 2, but"):
        net.forward()
    for blob, values in zip(net.params["c"], kept, strict=True):
        blob.reshape(*values.shape)
        blob.data[...] = -values
    assert_close(net.forward(), {"c": -whole})


def test_layers_of_one_name_may_share_all_their_blobs():
    twice = [linear(x, "y", 2, 'param { name: "w" }').replace('top: "y"', f'top: "{x}2"') for x in "ab"]
    net = build(constant("a", 1, 1, 1) + constant("b", 3, 1, 1) + "".join(twice))
    net.params["y"][0].data[...] = 4
    net.save("w")
    assert netrun.Net("net.prototxt", netrun.TEST, "w").forward() == {"a2": 4, "b2": 12}


HEAD = conv("x", "a", 4) + norm("a") + in_place("ReLU", "a")
TAIL = pool("a", "p") + in_place("Dropout", "p") + dense("p", "y", 3)
X = np.random.default_rng(0).standard_normal((5, 3, 9, 9)).astype("f")


def test_a_pass_may_stop_before_a_layer_that_would_refuse_its_shapes():
    net, head = build(FORCED + source("x", 2, 3, 6, 6) + HEAD + TAIL), build(FORCED + source("x", *X.shape) + HEAD)
    net.blobs["x"].reshape(*X.shape)
    assert_close(net.forward(x=X, end="a_ReLU"), head.forward(x=X))
    assert net.blobs["p"].shape == (2, 4, 2, 2)
    net.blobs["a"].diff[...] = net.blobs["a"].data
    assert_close(net.backward(start="a_ReLU"), head.backward(a=head.blobs["a"].data))
    with pytest.raises(NetrunError, match="layer 'y': its weights are"):
        net.forward()


def test_a_pass_may_start_at_a_blob_that_was_reshaped():
    data = layer("MemoryData", "", "x label", "memory_data_param { batch_size: 2 channels: 3 height: 9 width: 9 }", "x")
    nets = [build(FORCED + start + HEAD + TAIL) for start in (data, source("x", *X.shape))]
    for net in nets:
        net.blobs["x"].reshape(*X.shape)
        net.blobs["x"].data[...] = X
        net.blobs["y"].diff[...] = net.forward(start="a")["y"]
        net.backward()
    assert_close(*({"x": net.blobs["x"].diff, "a": net.params["a"][0].diff} for net in nets))
    net.blobs["p"].reshape(1, 4, 4, 4)
    assert net.forward(start="y")["y"].shape == (1, 3)
    with pytest.raises(NetrunError, match="layer 'y': its bottoms were reshaped"):
        net.backward()


def test_a_backward_pass_reaches_layers_that_ran_before_another_input_was_reshaped():
    text = FORCED + source("x", *X.shape) + HEAD + TAIL + source("z", 1, 3)
    text += layer("Concat", "y z", "all", "concat_param { axis: 0 }") + layer("TanH", "all", "out", "loss_weight: 1")
    net, reference = build(text), build(text, backend=exact())
    net.blobs["x"].data[...] = reference.blobs["x"].data[...] = X
    net.forward(end="y")
    for each in net, reference:
        each.blobs["z"].reshape(4, 3)
    net.forward(start="z")
    reference.forward()
    assert_close(net.backward(), reference.backward())


@pytest.mark.parametrize("kind", ["Flatten", "Split"])
def test_a_flattened_blob_is_its_bottoms_memory(kind):
    net = build(
        FORCED
        + source("x", 1, 2, 3, 3)
        + conv("x", "c", 2, "kernel_size: 2")
        + layer(kind, "c", "f")
        + linear("f", "y", 2)
    )
    net.forward()
    net.blobs["c"].data[...] = 1
    assert net.forward(start="y")["y"] == 16
    net.blobs["f"].data.flat = range(8)
    assert net.blobs["c"].data.ravel().tolist() == [*range(8)]
    net.backward(y=[[1]])
    assert net.params["y"][0].diff.tolist() == [[*range(8)]]
    net.blobs["f"].reshape(3, *net.blobs["f"].shape[1:])
    net.blobs["f"].data[...] = 2
    assert net.forward(start="y")["y"].tolist() == [[32]] * 3
    assert net.blobs["c"].data.ravel().tolist() == [*range(8)]


def test_a_shape_can_be_edited_and_a_span_can_be_empty():
    net = build(source("x", 2, 3) + python(Exp, "x", "y"))
    shape = net.blobs["x"].shape
    shape[0] = 5
    assert (shape, np.zeros(shape).shape, net.blobs["x"].shape) == ((5, 3), (5, 3), (2, 3))
    net.blobs["x"].reshape(*shape)
    assert net.forward(start="y", end="x")["x"].shape == (5, 3)
    assert (net._forward(2, 1), net._backward(0, 1), net.blobs["y"].shape) == (0, None, (2, 3))


def test_an_edit_of_a_constant_top_lasts_until_its_layer_runs():
    text = source("x", 1, 1, 2, 2) + layer("PriorBox", "x x", "boxes", "prior_box_param { min_size: 1 }")
    net = build(text + times("boxes", "y", 2), netrun.TEST)
    first = net.forward()["y"].copy()
    net.blobs["boxes"].data[...] = 1
    assert (net.forward(start="y times 2")["y"] == 2).all()
    np.testing.assert_array_equal(net.forward()["y"], first)
