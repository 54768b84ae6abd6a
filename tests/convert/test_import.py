import os
import random
import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from netrun.convert.check import MismatchError
from netrun.convert.from_onnx import node as rules
from netrun.errors import DefinitionError, FileError
from tests.convert.runners import assert_same, convert, drawn, execute, forward, loaded, saved
from tests.helpers import conv, dense, in_place, norm, pool, source

CAFFE = Path(os.environ.get("CAFFE_DIR", ""), "bin/python")
CAFFE_1_TYPES = {  # those of the cases recorded from it
    kind
    for path in (Path(__file__).parents[1] / "reference" / "layers").glob("*.prototxt")
    for kind in re.findall(r'type: "(\w+)"', path.read_text())
}
SHAPE = 2, 4, 8, 7


def write_model(*nodes, opset=19, shape=("n", *SHAPE[1:]), outputs=("y",)):
    """A node is (operator, inputs, outputs, attributes), and an input is a name or a constant."""
    made, constants = [], []
    for kind, inputs, results, attributes in nodes:
        names = [x if isinstance(x, str) else f"k{len(made)}_{i}" for i, x in enumerate(inputs)]
        constants += [
            numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names, inputs, strict=True) if name is not x
        ]
        made.append(helper.make_node(kind, names, results.split(), **attributes))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes) for name in names]
        for names, sizes in ((["x"], shape), (outputs, None))
    ]
    model = helper.make_model(
        helper.make_graph(made, "net", *ends, constants), opset_imports=[helper.make_opsetid("", opset)], ir_version=9
    )
    onnx.save(model, "model.onnx")


def node(kind, *inputs, to="y", **attributes):
    return kind, inputs, to, attributes


def agrees(shape=SHAPE, outputs=("y",)):
    convert("model.onnx", "net.prototxt")
    net, inputs = loaded("net"), {"x": drawn(*shape)}
    assert {each.type for each in net.layers} <= CAFFE_1_TYPES
    assert_same(forward(net, inputs), execute("model.onnx", inputs, list(outputs), checked=False))


f = np.float32
SQUEEZED = node("GlobalAveragePool", "x", to="s")
CASES = {
    **{kind: [node(kind, "x")] for kind in ("Abs", "Elu", "Exp", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu")},
    **{kind: [node(kind, "x")] for kind in ("LogSoftmax", "Mish", "Neg", "Sigmoid", "Softmax", "Softplus", "Tanh")},
    **{f"{kind} by channel": [node(kind, "x", drawn(4, 1, 1))] for kind in ("Add", "Sub", "Mul", "Div", "PRelu")},
    **{f"{kind} from a constant": [node(kind, drawn(4, 1, 7), "x")] for kind in ("Sub", "Div")},
    **{
        f"{kind} of two": [node("Exp", "x", to="e"), node(kind, "x", "e")]
        for kind in ("Sub", "Mul", "Div", "Max", "Mean")
    },
    **{f"{kind} squeezed": [SQUEEZED, node(kind, "s", "x")] for kind in ("Sub", "Mul")},
    "by pixel": [node("Conv", "x", drawn(1, 4, 1, 1), to="m"), node("Mul", "x", "m")],
    "Clip": [node("Clip", "x", f(-0.5), f(0.7))],
    "Clip above": [node("Clip", "x", "", f(0.7))],
    "Conv": [
        node("Conv", "x", drawn(6, 2, 3, 2), drawn(6), group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 0])
    ],
    "Conv as TensorFlow pads": [node("Conv", "x", drawn(3, 4, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")],
    "Conv after Pad": [node("Pad", "x", [0, 0, 2, 0, 0, 0, 0, 1], to="p"), node("Conv", "p", drawn(3, 4, 3, 3))],
    "ConvTranspose": [
        node(
            "ConvTranspose", "x", drawn(4, 3, 3, 3), drawn(3), strides=[2, 2], pads=[1, 0, 1, 1], output_padding=[1, 0]
        )
    ],
    "Gemm": [node("Flatten", "x", to="r"), node("Gemm", "r", drawn(224, 3), drawn(1, 3), alpha=0.5, beta=2.0)],
    "LRN": [node("LRN", "x", size=3, alpha=0.5, bias=2.0)],
    "MatMul": [node("MatMul", "x", drawn(7, 3))],
    "Pad": [node("Pad", "x", [0, 0, 1, 0, 0, 0, 2, 3])],
    "Pow": [node("Pow", "x", f(2))],
    "ReduceMean": [node("ReduceMean", "x", [-1, -2], keepdims=0)],
    "Resize": [node("Resize", "x", "", f([1, 1, 2, 3]))],
    "Resize linearly": [node("Resize", "x", "", f([1, 1, 2, 3]), mode="linear")],
    "Slice": [node("Slice", "x", [1, -3], [3, 99], [1, -1])],
    "Split": [node("Split", "x", [1, 2, 1], to="a b c", axis=1), node("Concat", "c", "a", axis=1)],
    "Transpose": [node("Transpose", "x", perm=[0, 2, 3, 1])],
    **{kind: [node(kind, "x")] for kind in ("Celu", "Erf", "Hardmax", "LpNormalization", "Selu", "Sign", "Softsign")},
    **{f"{kind} of channels": [node(kind, "x", [1])] for kind in ("ReduceL2", "ReduceMin", "ReduceProd", "ReduceSum")},
    **{f"Pad by {mode}": [node("Pad", "x", [0, 0, 2, 1, 0, 0, 1, 3], mode=mode)] for mode in ("reflect", "edge")},
    **{f"DepthToSpace {mode}": [node("DepthToSpace", "x", blocksize=2, mode=mode)] for mode in ("DCR", "CRD")},
    "InstanceNormalization": [node("InstanceNormalization", "x", drawn(4), drawn(4))],
    "LayerNormalization": [node("LayerNormalization", "x", drawn(7), drawn(7))],
    "strided Slice": [node("Slice", "x", [1, -1], [99, -99], [2, 3], [2, -2])],
    "attention": [node("Transpose", "x", perm=[0, 1, 3, 2], to="t"), node("MatMul", "x", "t")],
    "reversed axes": [node("Transpose", "x", perm=[0, 3, 2, 1])],
    "dilated MaxPool": [node("MaxPool", "x", kernel_shape=[2, 3], dilations=[2, 2], pads=[1, 1, 1, 1])],
    "Resize by corners": [
        node("Resize", "x", "", f([1, 1, 2, 2]), mode="linear", coordinate_transformation_mode="align_corners")
    ],
    "Resize to sizes": [node("Resize", "x", "", "", [5, 9], axes=[2, 3], mode="cubic")],
    "low scores": [node("Sub", "x", f(12), to="a"), node("Sigmoid", "a")],
    "unsorted": [node("Exp", "a"), node("Relu", "x", to="a")],
    "computed shape": [
        node("Shape", "x", end=1, to="n"),
        node("Concat", "n", [2, -1], axis=0, to="s"),
        node("Reshape", "x", "s"),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    write_model(*CASES[name])
    agrees()


def pooling(seed):
    choose = random.Random(seed).randint
    kernel = [choose(2, 4), choose(2, 4)]
    options = {
        "strides": [choose(1, k) for k in kernel],
        "pads": [choose(0, k // 2) for k in kernel] * 2,
        "ceil_mode": choose(0, 1),
    }
    kind, more = ("MaxPool", {}) if seed % 3 == 0 else ("AveragePool", {"count_include_pad": seed % 2})
    return node(kind, "x", kernel_shape=kernel, **options, **more)


@pytest.mark.parametrize("seed", range(30))
def test_pooling(seed):
    write_model(pooling(seed))
    agrees()


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("stride", [1, 2])
def test_pooling_as_tensorflow_pads(kind, stride):
    write_model(node(kind, "x", kernel_shape=[3, 3], strides=[stride] * 2, auto_pad="SAME_UPPER"))
    agrees()


def test_old_softmax_joins_axes():
    write_model(node("Softmax", "x"), opset=11)
    agrees()


def test_an_output_can_be_read_too():
    write_model(node("Conv", "x", drawn(3, 4, 1, 1)), node("Relu", "y", to="z"), outputs=["y", "z"])
    agrees(outputs=["y", "z"])


def test_an_export_comes_back():
    text = source("x", *SHAPE) + conv("x", "c", 3, "kernel_size: 1") + norm("c") + in_place("PReLU", "c")
    saved(text + pool("c", "p", "pool: AVE kernel_size: 3 stride: 2 pad: 1") + pool("p", "q") + dense("q", "y", 3))
    convert("net.prototxt net.caffemodel", "model.onnx")
    agrees()


def export_resnet18(x, width, **options):
    torch = pytest.importorskip("torch")
    from tests.convert.torch_resnet import resnet18

    net = resnet18(width)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, (torch.from_numpy(x),), "model.onnx", input_names=["x"], output_names=["y"], dynamo=False, **options
        )
    convert("model.onnx", "net.caffemodel")
    return {"y": net(torch.from_numpy(x)).detach().numpy()}


@pytest.mark.parametrize("folded", [True, False])
def test_resnet18(folded):
    x = drawn(1, 3, 64, 64)
    want = export_resnet18(x, 4, do_constant_folding=folded)
    assert_same(forward(loaded("net"), {"x": x}), want)


@pytest.mark.skipif("CAFFE_DIR" not in os.environ, reason="needs a real Caffe in CAFFE_DIR")
def test_real_caffe_agrees():
    inputs = {"resnet": drawn(1, 3, 224, 224)}
    want = {"resnet": export_resnet18(inputs["resnet"], 64, do_constant_folding=False)["y"]}
    convert("model.onnx", "resnet.prototxt")
    for name, nodes in (CASES | {f"pool {seed}": [pooling(seed)] for seed in range(30)}).items():
        write_model(*nodes)
        convert("model.onnx", f"{name}.prototxt")
        inputs[name] = drawn(*SHAPE)
        want[name] = execute("model.onnx", {"x": inputs[name]}, ["y"], checked=False)["y"]
    np.savez("inputs.npz", **inputs)
    script = """if 1:
        import caffe, numpy
        outputs = {}
        for name, x in numpy.load("inputs.npz").items():
            net = caffe.Net(name + ".prototxt", caffe.TEST, weights=name + ".caffemodel")
            net.blobs["x"].reshape(*x.shape)
            outputs[name] = net.forward(x=x)["y"].copy()
        numpy.savez("outputs.npz", **outputs)
    """
    subprocess.run([CAFFE, "-c", script], check=True, env={"GLOG_minloglevel": "2"})
    assert_same(dict(np.load("outputs.npz")), want)


def test_all_nodes_without_an_equivalent_are_named():
    write_model(node("Cos", "x", to="a"), node("Pow", "a", "x", to="b"), node("Sin", "b"))
    with pytest.raises(
        DefinitionError, match=r"(?s)3 layers.*Cos node 'a'.*Pow node 'b': Caffe needs its input 'x'.*Sin node 'y'"
    ):
        convert("model.onnx", "net.prototxt")
    assert list(Path().iterdir()) == [Path("model.onnx")]


def test_free_sides_need_a_shape():
    write_model(node("Relu", "x"), shape=["n", 4, "h", "w"])
    with pytest.raises(DefinitionError, match="--input-shape"):
        convert("model.onnx", "net.prototxt")
    convert("model.onnx", "net.prototxt", input_shapes={"x": SHAPE})
    assert loaded("net").blobs["y"].shape == SHAPE


def test_a_mismatch_names_the_node(monkeypatch):
    monkeypatch.setitem(rules.OPERATORS, "Tanh", rules.OPERATORS["Relu"]._replace(rule=lambda n: n.x.apply("Sigmoid")))
    write_model(node("Relu", "x", to="a"), node("Tanh", "a", to="b"), node("Exp", "b"))
    with pytest.raises(MismatchError, match="model.onnx: Tanh node 'b' is the first that differs"):
        convert("model.onnx", "net.prototxt")
    assert list(Path().iterdir()) == [Path("model.onnx")]


def test_external_data_is_read():
    write_model(*CASES["Conv"])
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    agrees()


EXTREME = {
    **{kind: node(kind, "x") for kind in ("Elu", "HardSigmoid", "HardSwish", "Mish", "Sigmoid", "Softplus", "Tanh")},
    **{f"{kind} {axis}": node(kind, "x", axis=axis) for kind in ("Softmax", "LogSoftmax") for axis in (0, 1, -1)},
    "wide Clip": node("Clip", "x", f(-1e9), f(1e4)),
}


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 2, 300)])
@pytest.mark.parametrize("name", EXTREME)
def test_values_that_are_far_apart_each_stay_right(name, shape):
    write_model(EXTREME[name], shape=shape)
    convert("model.onnx", "net.prototxt")
    net = loaded("net")
    inputs = {"x": drawn(*shape) * np.resize(f([1e-3, 1, 30, 500, 1e5, 1, 1]), shape)}
    assert {each.type for each in net.layers} <= CAFFE_1_TYPES
    want = execute("model.onnx", inputs, ["y"], checked=False)
    np.testing.assert_allclose(forward(net, inputs)["y"], want["y"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "forks"), [("Resize linearly", False), ("Resize by corners", True)])
def test_bilinear_resizing_takes_any_size(name, forks):
    write_model(*CASES[name], shape=["n", 4, "h", "w"])
    convert("model.onnx", "net.prototxt", input_shapes={"x": SHAPE}, forks=forks)
    inputs = {"x": drawn(3, 4, 5, 11)}
    assert_same(forward(loaded("net"), inputs), execute("model.onnx", inputs, ["y"], checked=False))


def test_a_tied_size_is_reported_with_the_way_out():
    write_model(*CASES["Resize by corners"], shape=["n", 4, "h", "w"])
    notes = " ".join(convert("model.onnx", "net.prototxt", input_shapes={"x": SHAPE}).notes)
    assert re.search("only for this image size.*fails at 'resize'.*--forks.*Interp", notes)


def test_forks_take_one_layer_each():
    write_model(
        node("Clip", "x", f(0), f(6), to="a"),
        node("Reshape", "a", [0, 2, 2, 8, 7], to="b"),
        node("Transpose", "b", perm=[0, 2, 1, 3, 4], to="c"),
        node("Reshape", "c", [0, 4, 8, 7], to="d"),
        node("Resize", "d", "", f([1, 1, 2, 2]), to="e"),
        node("LpNormalization", "e", axis=1, to="g"),
        node("Transpose", "g", perm=[0, 2, 3, 1]),
    )
    convert("model.onnx", "net.prototxt", forks=True)
    types = [each.type for each in loaded("net").layers]
    assert types == ["Input", "ReLU6", "ShuffleChannel", "Upsample", "Normalize", "Permute"]


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 3, 1, 2), (3, 1, 0, 2), (2, 3, 1, 0)])
def test_long_axes_move_in_parts(order):
    write_model(node("Transpose", "x", perm=order), shape=(2, 36, 3, 40))
    agrees((2, 36, 3, 40))


def test_half_precision_becomes_float32():
    half = drawn(3, 4, 1, 1).astype(np.float16)
    nodes = ("Cast", ["x"], "h", {"to": 10}), node("Conv", "h", half, to="c"), ("Cast", ["c"], "y", {"to": 1})
    write_model(*nodes)
    convert("model.onnx", "net.prototxt")
    [weights] = next(iter(loaded("net").params.values()))
    np.testing.assert_array_equal(weights.data, half)
    assert "weight_filler" in Path("net.prototxt").read_text(encoding="utf-8")


def test_outputs_cut_off_what_cannot_be_imported():
    write_model(node("Relu", "x", to="a"), node("Sin", "a"))
    convert("model.onnx", "net.prototxt", outputs=["a"])
    assert loaded("net").outputs == ["a"]


@pytest.mark.posix
def test_linked_data_must_be_where_the_model_is():
    write_model(*CASES["Conv"])
    for folder in "blobs", "snapshot":
        Path(folder).mkdir()
    onnx.save(onnx.load("model.onnx"), "blobs/m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    Path("snapshot/data").symlink_to("../blobs/data")
    Path("snapshot/linked.onnx").symlink_to("../blobs/m.onnx")
    Path("snapshot/copied.onnx").write_bytes(Path("blobs/m.onnx").read_bytes())
    convert("snapshot/linked.onnx", "net.prototxt")
    with pytest.raises(FileError, match="outside its own folder"):
        convert("snapshot/copied.onnx", "other.prototxt")


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("reverse", 1), ("bidirectional", 2)])
@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [("LSTM", 4, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("RNN", 1, {})],
)
def test_recurrent_cells(direction, count, kind, gates, options):
    weights = drawn(count, 3 * gates, 4), drawn(count, 3 * gates, 3), drawn(count, 6 * gates)
    cell = node(kind, "x", *weights, to="y h", hidden_size=3, direction=direction, **options)
    write_model(cell, shape=(5, 2, 4), outputs="yh")
    agrees((5, 2, 4), "yh")


def test_a_cell_that_gives_only_its_last_state():
    write_model(node("GRU", "x", drawn(1, 9, 4), drawn(1, 9, 3), to="all y", hidden_size=3), shape=(5, 2, 4))
    model = onnx.load("model.onnx")
    model.graph.node[0].output[0] = ""
    onnx.save(model, "model.onnx")
    agrees((5, 2, 4))


def test_an_operator_that_onnx_runtime_lacks():
    write_model(node("Relu", "x", to="a"), node("GlobalLpPool", "a", p=3), opset=22)
    convert("model.onnx", "net.prototxt")
    x = drawn(*SHAPE)
    assert_same(forward(loaded("net"), {"x": x}), {"y": np.cbrt((x.clip(0) ** 3).sum((2, 3), keepdims=True))})


def test_a_node_that_cannot_run_is_named():
    write_model(node("Relu", "x", to="a"), node("Add", "a", drawn(5), to="b"), node("Exp", "b"))
    with pytest.raises(FileError, match="model.onnx: Add node 'b': ONNX Runtime, .* cannot run it"):
        convert("model.onnx", "net.prototxt")
