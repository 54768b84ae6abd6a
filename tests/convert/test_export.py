import ast
import random
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import netrun
from netrun.backends import Backend
from netrun.convert.check import MismatchError
from netrun.convert.site import OP_RULES
from netrun.errors import DefinitionError, FileError
from netrun.plan import ops
from tests.convert.runners import FORMATS, assert_same, convert, drawn, execute, forward, module, saved
from tests.helpers import build, conv, dense, in_place, layer, norm, pool, project, source, write

IMAGE = source("x", 2, 4, 9, 8)
BOTH = "net.prototxt net.caffemodel"


def declared(path="model.onnx"):
    graph = onnx.load(path).graph
    return {x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in graph.input}


def agree(text, *inputs, formats=FORMATS):
    """At the declared shapes, or else for each of these sets of inputs."""
    net = saved(text)
    inputs = inputs or [{name: drawn(*net.blobs[name].shape) for name in net.inputs}]
    for suffix in formats:
        convert(BOTH, f"model.{suffix}")
        for given in inputs:
            assert_same(execute(f"model.{suffix}", given, net.outputs), forward(net, given))


def unary(kind, options=""):
    return layer(kind, "x", "y", options)


FORKS = {
    "Axpy": pool("x", "a", "pool: AVE global_pooling: true") + layer("Axpy", "a x x", "y"),
    "BN": unary("BN"),
    "BN by the batch": unary("BN", "bn_param { bn_mode: LEARN }"),
    "BN of SegNet": unary("BN", "bn_param { bn_mode: INFERENCE }"),
    "BatchNorm of NVIDIA": unary("BatchNorm", "batch_norm_param { scale_bias: true }"),
    "Clip": unary("Clip", "clip_param { min: -0.5 max: 1 }"),
    "Depthwise": unary("ConvolutionDepthwise", "convolution_param { kernel_size: 3 }"),
    "Dropout unscaled": unary("Dropout", "dropout_param { dropout_ratio: 0.3 scale_train: false }"),
    "DummyData": layer("DummyData", "", "k", "dummy_data_param { shape { dim: 4 } data_filler { value: 3 } }")
    + layer("Scale", "x k", "y"),
    "Interp": unary("Interp", "interp_param { zoom_factor: 3 pad_beg: -1 pad_end: -2 }"),
    "Interp to a bottom": pool("x", "p") + layer("Interp", "p x", "y"),
    "Interp to a size": unary("Interp", "interp_param { height: 5 width: 1 }"),
    "Mish": unary("Mish"),
    "Normalize": unary("Normalize"),
    "Normalize pixels": unary("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    "Parameter": layer("Parameter", "", "k", "parameter_param { shape { dim: 4 } }") + layer("Bias", "x k", "y"),
    "Permute": unary("Permute", "permute_param { order: [0, 2] }"),
    "PriorBox": pool("x", "p")
    + layer("PriorBox", "p x", "y", "prior_box_param { min_size: 3 max_size: 6 aspect_ratio: 2 clip: true }"),
    "ReLU6": unary("Power", "power_param { scale: 5 }") + in_place("ReLU6", "y"),
    "ShuffleChannel": unary("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    "Stochastic": unary("AbsVal") + pool("y", "z", "pool: STOCHASTIC kernel_size: 3 stride: 2"),
    "Swish": unary("Swish", "swish_param { beta: 2 }"),
    "Unpooling": pool("x", "p mask") + layer("Upsample", "p mask", "y", "upsample_param { scale: 2 }"),
    "Upsample": unary("Upsample", "upsample_param { scale: 3 }"),
    "ceil_mode": pool("x", "y", "kernel_size: 3 stride: 2 ceil_mode: false"),
}


@pytest.mark.parametrize("name", FORKS)
def test_layers_that_caffe_1_lacks_at_any_size(name):
    agree(IMAGE + FORKS[name], {"x": drawn(2, 4, 9, 8)}, {"x": drawn(3, 4, 6, 11)})


@pytest.mark.parametrize("seed", range(20))
def test_pooling_rounds_and_divides_as_in_caffe_at_every_size(seed):
    choose = random.Random(seed).randint
    kernel = choose(2, 5), choose(2, 5)
    options = f"pool: {('MAX', 'AVE')[seed % 2]} stride_h: {choose(1, kernel[0])} stride_w: {choose(1, kernel[1])} "
    options += f"kernel_h: {kernel[0]} kernel_w: {kernel[1]} pad_h: {choose(0, kernel[0] - 1)} pad_w: {choose(0, 1)}"
    agree(IMAGE + pool("x", "y", options), *({"x": drawn(1, 4, side, 16 - side)} for side in range(5, 11)))


def detector(options):
    heads = "".join(
        conv("x", name, 3 * count, "kernel_size: 1")
        + layer("Permute", name, f"{name}_last", "permute_param { order: [0, 2, 3, 1] }")
        + layer("Flatten", f"{name}_last", f"{name}_rows")
        for name, count in (("where", 4), ("what", 3))
    )
    priors = layer("PriorBox", "x x", "priors", "prior_box_param { min_size: 4 aspect_ratio: 2 }")
    options = f"detection_output_param {{ num_classes: 3 {options} }}"
    return IMAGE + heads + priors + layer("DetectionOutput", "where_rows what_rows priors", "y", options)


@pytest.mark.parametrize(
    "options",
    [
        "code_type: CENTER_SIZE confidence_threshold: 0.1 keep_top_k: 9 nms_param { nms_threshold: 0.45 top_k: 30 }",
        "code_type: CORNER_SIZE background_label_id: 2 nms_param { top_k: 5 }",
        "variance_encoded_in_target: true background_label_id: -1 keep_top_k: 40",
        "confidence_threshold: 1000",
    ],
)
def test_detections(options):
    agree(detector(options), {"x": drawn(3, 4, 6, 7)})


def test_clipped_detections():
    agree(detector("code_type: CENTER_SIZE clip: true nms_param { nms_threshold: 0.45 }"), {"x": drawn(3, 4, 6, 7)})


def test_tied_detections_keep_their_order():
    text = detector("code_type: CENTER_SIZE keep_top_k: 11 nms_param { top_k: 20 }")
    agree(text.replace('layer { name: "priors"', in_place("Threshold", "what_rows") + 'layer { name: "priors"'))


def test_regions_and_their_number_are_free():
    options = "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.5 }"
    regions = np.float32([[0, 0, 0, 15, 17], [1, 3, 5, 7, 5], [1, -9, 1, 30, 9], [0, 40, 40, 50, 50]])
    text = IMAGE + source("rois", 1, 5) + layer("ROIPooling", "x rois", "y", options)
    agree(text, {"x": drawn(2, 4, 9, 8), "rois": regions})
    assert declared() == {"x": ["batch", 4, "height", "width"], "rois": ["rois_batch", 5]}


@pytest.mark.parametrize("kind", ["LSTM", "RNN", "PeepholeLSTM"])
def test_sequences_of_any_length(kind):
    text = source("x", 4, 2, 3) + source("cont", 4, 2) + layer(kind, "x cont", "y", "recurrent_param { num_output: 5 }")
    agree(text, {"x": drawn(7, 3, 3), "cont": np.float32(drawn(7, 3) > -0.5) * np.float32(np.arange(7) > 0)[:, None]})
    assert declared() == {"x": ["steps", "batch", 3], "cont": ["steps", "batch"]}


@pytest.mark.parametrize(
    ("tail", "sizes"),
    [
        ("", ["batch", 4, "height", "width"]),
        (dense("c", "y", 3), ["batch", 4, 9, 8]),
        (pool("c", "p", "global_pooling: true") + dense("p", "y", 3), ["batch", 4, "height", "width"]),
        (layer("SPP", "c", "y", "spp_param { pyramid_height: 2 }"), ["batch", 4, 9, 8]),
        (layer("Scale", "c", "y", "scale_param { axis: 2 }"), ["batch", 4, 9, "width"]),
        (layer("Reshape", "c", "y", "reshape_param { shape { dim: [2, 126] } }"), [2, 4, 9, 8]),
    ],
)
def test_sizes_are_free_where_the_net_allows(tail, sizes):
    agree(IMAGE + conv("x", "c", 3) + tail, formats=["onnx"])
    assert declared() == {"x": sizes}
    convert(BOTH, "model.onnx", fixed_shape=True)
    assert declared() == {"x": [2, 4, 9, 8]}


def test_crop_follows_the_size_of_its_second_bottom():
    grow = layer("Deconvolution", "p", "up", "convolution_param { num_output: 2 kernel_size: 6 stride: 2 }")
    text = IMAGE + pool("x", "p") + grow + layer("Crop", "up x", "y", "crop_param { offset: 2 }")
    agree(text, {"x": drawn(1, 4, 12, 7)})


def test_the_module_learns_as_the_net_does():
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    shared = 'param { name: "w" } param { name: "b" }'
    text = IMAGE + conv("x", "a", 4, "kernel_size: 3 pad: 1", shared) + norm("a") + in_place("PReLU", "a")
    text += conv("a", "b", 4, "kernel_size: 3 pad: 1", shared) + dense("b", "y", 3, extra="param { lr_mult: 0 }")
    saved(text)
    convert(BOTH, "model.py")
    torch_net, x = module().train(), drawn(2, 4, 9, 8)
    net = build("force_backward: true\n" + text, weights="net.caffemodel", backend=Backend())
    y = torch_net(torch.from_numpy(x))
    y.backward(torch.from_numpy(drawn(2, 3)))
    assert_same({"y": y.detach().numpy()}, net.forward(x=x))
    net.backward(y=drawn(2, 3))
    gradients = {name: p.grad.numpy() for name, p in torch_net.named_parameters() if p.requires_grad}
    homes = {"a.weight": ("a", 0), "a.bias": ("a", 1), "a_PReLU.weight": ("a_PReLU", 0), "y.bias": ("y", 1)}
    homes |= {"a_BatchNorm.weight": ("a_Scale", 0), "a_BatchNorm.bias": ("a_Scale", 1)}
    assert_same(gradients, {name: net.params[owner][slot].diff for name, (owner, slot) in homes.items()})
    safetensors.save_model(torch_net, "model.safetensors")
    assert torch.equal(module().a_BatchNorm.running_mean, torch_net.a_BatchNorm.running_mean)


def test_the_module_is_plain_pytorch():
    saved(IMAGE + conv("x", "conv", 3) + norm("conv") + in_place("ReLU", "conv") + in_place("Dropout", "conv"))
    convert(BOTH, "model.py")
    text = Path("model.py").read_text()
    assert "netrun" not in text
    assert "self.conv = nn.Conv2d(4, 3, 3)\n" in text
    assert "conv = F.dropout(conv, 0.5, self.training)\n" in text


def test_names_stay_names():
    names = [
        r"a\");import(os);(\"",
        r"two\nlines",
        "../up",
        "class",
        "torch",
        "self",
        "forward",
        "0",
        "é",
        "a/b",
        "a_b",
    ]
    names += ["__x", "{x}", r"\\", "F", "training", r"'''\"\"\""]
    text = r'name: "\"\"\"\nraise" ' + source(r"in\n\"put", 1, 2, 3, 3) + source("zip", 1, 2)
    for name in names:
        text += conv(r"in\n\"put", name, 2, "kernel_size: 1")
    agree(text + layer("ReLU", "zip", "rectified"), formats=["onnx"])
    agree(text + layer("Eltwise", "torch F", "nn") + in_place("ReLU", "zip"), formats=["py"])
    imported = [node for node in ast.walk(ast.parse(Path("model.py").read_text())) if isinstance(node, ast.Import)]
    assert {alias.name.partition(".")[0] for node in imported for alias in node.names} == {"torch", "safetensors"}


def test_copies_and_inputs_can_be_outputs():
    agree(
        IMAGE
        + layer("Split", "x", "a b")
        + layer("ReLU", "x", "c")
        + layer("Dropout", "c", "d")
        + layer("Split", "c", "e")
    )


def test_a_training_net_is_deployed():
    project()
    net = netrun.Net("net.prototxt", netrun.TEST, backend=Backend(), seed=1)
    net.params["conv_BatchNorm"][1].data[...] = net.params["conv_BatchNorm"][2].data[...] = 1
    net.save("net.caffemodel")
    net.forward()
    result = convert(BOTH, "model.onnx")
    assert "crop the central 6 x 6" in result.notes[1]
    powers = np.exp(net.blobs["scores"].data)
    got = execute("model.onnx", {"data": net.blobs["data"].data}, ["prob"])
    assert_same(got, {"prob": powers / powers.sum(1, keepdims=True)})
    convert("net.prototxt", "deploy.prototxt")
    assert netrun.Net("deploy.prototxt", netrun.TEST, "net.caffemodel", backend=Backend()).outputs == ["prob"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_mismatch_names_the_first_layer_and_writes_nothing(suffix, monkeypatch):
    monkeypatch.setitem(OP_RULES, ops.TanH, lambda site, node, x: site.target.call("Tanh", x * 1.01))
    saved(IMAGE + conv("x", "c", 3) + in_place("TanH", "c") + in_place("Sigmoid", "c") + layer("TanH", "c", "y"))
    write(f"model.{suffix}", "earlier")
    with pytest.raises(MismatchError, match="net.prototxt:3: layer 'c_TanH' is the first that differs"):
        convert(BOTH, f"model.{suffix}")
    assert sorted(path.name for path in Path().iterdir()) == [f"model.{suffix}", "net.caffemodel", "net.prototxt"]
    assert Path(f"model.{suffix}").read_text() == "earlier"


def test_a_mismatch_that_the_output_hides_is_found(monkeypatch):
    monkeypatch.setitem(OP_RULES, ops.TanH, lambda site, node, x: x)
    saved(source("x", 1, 8, 100, 100) + unary("TanH") + layer("Threshold", "y", "z"))
    with pytest.raises(MismatchError, match="layer 'y' is the first"):
        convert("net.prototxt", "model.onnx")


def test_magnified_rounding_is_no_mismatch(monkeypatch):
    monkeypatch.setitem(OP_RULES, ops.Abs, lambda site, node, x: site.target.call("Abs", x) * 1.000001)
    text = IMAGE + layer("ReLU", "x", "a") + layer("AbsVal", "a", "b")
    write("net.prototxt", text + layer("Eltwise", "a b", "y", "eltwise_param { coeff: [1, -0.999] }"))
    assert "every layer agrees" in convert("net.prototxt", "model.onnx").check


def test_weights_that_are_not_finite_are_refused():
    net = saved(IMAGE + conv("x", "c", 3) + dense("c", "y", 2))
    net.params["c"][0].data[...] = np.nan
    net.save("net.caffemodel")
    with pytest.raises(MismatchError, match="layer 'c': its values are not finite"):
        convert(BOTH, "model.onnx")


def test_all_layers_that_cannot_be_converted_are_named_and_none_is_run(monkeypatch):
    write("planted.py", "raise SystemExit")
    monkeypatch.syspath_prepend(Path.cwd())
    text = IMAGE + source("keep", 2) + layer("Filter", "x keep", "a")
    text += layer("Python", "x", "b", 'python_param { module: "planted" layer: "Layer" }')
    write("net.prototxt", text + layer("Dropout", "x", "c", "dropout_param { sample_weights_test: true }"))
    with pytest.raises(DefinitionError, match=r"(?s)3 layers cannot.*'a': a Filter.*'b': a Python.*'c': it draws"):
        convert("net.prototxt", "model.onnx", random_weights=True)
    assert "planted" not in sys.modules


def test_unfilled_layers_are_refused():
    saved(IMAGE + conv("x", "conv1", 3) + dense("conv1", "scores", 2))
    write("net.prototxt", IMAGE + conv("x", "conv1", 3) + dense("conv1", "score", 2))
    with pytest.raises(FileError, match="'score'; did you mean 'scores'"):
        convert(BOTH, "model.onnx")
    with pytest.raises(FileError, match="--random-weights"):
        convert("net.prototxt", "model.onnx")
    assert convert(BOTH, "model.onnx", allow_unfilled=True).files == [Path("model.onnx")]
