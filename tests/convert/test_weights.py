import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import netrun
from netrun.backends import Backend
from netrun.errors import DefinitionError, FileError, NetrunError
from netrun.formats import schema
from netrun.formats.weights import blobs
from netrun.formats.weights.caffemodel import read_weights
from tests.convert.runners import assert_same, convert, drawn, execute, forward, loaded, saved
from tests.helpers import conv, dense, in_place, layer, norm, pool, source, weights, write

IMAGE = source("x", 2, 4, 6, 5)
SMALL = IMAGE + conv("x", "a/b", 3) + dense("a/b", "y", 2)
BOTH = "net.prototxt net.caffemodel"


def assert_loads_as(path, net):
    again = netrun.Net("net.prototxt", netrun.TEST, path, backend=Backend())
    assert_same(weights(again), weights(net), tolerance=0)


def rewrite(change):
    model = schema.NetParameter.FromString(Path("net.caffemodel").read_bytes())
    change(model)
    Path("net.caffemodel").write_bytes(model.SerializeToString())


def pad_to_four_axes(model):
    for blob in (blob for each in model.layer for blob in each.blobs):
        blob.num, blob.channels, blob.height, blob.width = [1, 1, 1, 1, *blob.shape.dim][-4:]
        blob.ClearField("shape")


@pytest.mark.parametrize("suffix", ["npz", "safetensors", "caffemodel"])
@pytest.mark.parametrize("prototxt", ["", "net.prototxt"])
@pytest.mark.parametrize("old", [False, True])
def test_named_arrays_go_both_ways(suffix, prototxt, old):
    odd = r"\"q\"\n../.0"
    net = saved(SMALL + dense("y", odd, 1) + layer("Scale", odd, "file", "scale_param { num_axes: 0 }"))
    if old:
        rewrite(pad_to_four_axes)
    convert(f"{prototxt} net.caffemodel", f"arrays.{suffix}")
    if suffix != "caffemodel":
        arrays = dict(np.load("arrays.npz")) if suffix == "npz" else safetensors.numpy.load_file("arrays.safetensors")
        assert set(arrays) == {f"{name}.{slot}" for name, slot in weights(net)}
        assert arrays["y.0"].shape == (1, 1, 2, 36)[0 if old and not prototxt else 2 :]
    convert(f"arrays.{suffix} {prototxt}", "back.caffemodel")
    assert_loads_as("back.caffemodel", net)


def test_arrays_stand_for_a_caffemodel_and_take_pytorchs_names():
    net = saved(SMALL)
    arrays = {f"{name}.{('weight', 'bias')[slot]}": np.float64(values) for (name, slot), values in weights(net).items()}
    np.savez("arrays.npz", **arrays)
    convert("net.prototxt arrays.npz", "model.onnx")
    inputs = {"x": drawn(2, 4, 6, 5)}
    assert_same(execute("model.onnx", inputs, ["y"]), forward(net, inputs))


class Planted:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    np.savez("a.npz", **{"y.0": np.array([Planted()])})
    np.save("a.npy", np.array([Planted()]))
    Path("a.pth").write_bytes(Path("a.npz").read_bytes())
    for name, output in ("a.npz", "b.caffemodel"), ("a.npy", "b.binaryproto"), ("a.pth", "b.caffemodel"):
        with pytest.raises(FileError, match="pickle"):
            convert(name, output)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("suffix", ["npz", "npy", "safetensors", "caffemodel", "onnx", "binaryproto", "solverstate"])
@pytest.mark.parametrize("content", [b"", b"\1\2 not this format", b"PK\3\4 cut"])
def test_damaged_files_are_named(suffix, content):
    Path(f"bad.{suffix}").write_bytes(content)
    with pytest.raises(FileError, match=f"bad.{suffix}"):
        convert(f"bad.{suffix}", {"npy": "out.binaryproto", "binaryproto": "out.npy"}.get(suffix, "out.caffemodel"))
    assert list(Path().iterdir()) == [Path(f"bad.{suffix}")]


def test_arrays_must_fit_the_net():
    arrays = {f"{name}.{slot}": values for (name, slot), values in weights(saved(SMALL)).items()}
    np.savez("arrays.npz", **arrays | {"y.0": arrays["y.0"].T})
    with pytest.raises(DefinitionError, match=r"layer 'y': its blobs are \(2 x 36, 2\), but .* \(36 x 2, 2\)"):
        convert("net.prototxt arrays.npz", "out.caffemodel")


def test_inputs_are_never_overwritten_and_other_files_are_kept():
    saved(SMALL)
    convert("net.caffemodel", "model.safetensors")
    before = Path("model.safetensors").read_bytes()
    for files, output, options in (
        (BOTH, "net.caffemodel", {}),
        ("net.prototxt model.safetensors", "net.caffemodel", {"fold": True}),
        ("net.prototxt model.safetensors", "model.py", {}),
    ):
        with pytest.raises(FileError, match="is also an input"):
            convert(files, output, **options)
    for _ in range(2):
        convert(BOTH, "model.py")
    assert [path.read_bytes() for path in Path().glob("*.previous-*")] == [before]
    assert Path("model.safetensors").stat().st_mode == Path("model.py").stat().st_mode


def deconv(bottom, top):
    return layer("Deconvolution", bottom, top, "convolution_param { num_output: 6 group: 2 kernel_size: 2 }")


SHARED = 'param { name: "w" }'


@pytest.mark.parametrize(
    ("text", "types"),
    [
        (conv("x", "y", 3, "kernel_size: 3 bias_term: false") + norm("y") + in_place("ReLU", "y"), "Convolution ReLU"),
        (deconv("x", "y") + norm("y") + in_place("Bias", "y"), "Deconvolution"),
        (dense("x", "a", 3) + layer("BatchNorm", "a", "b") + layer("Scale", "b", "y"), "InnerProduct"),
        (dense("x", "y", 3, "transpose: true") + norm("y"), "InnerProduct"),
        (dense("x", "y", 4, "axis: 2") + norm("y"), "InnerProduct Scale"),
        (conv("x", "y", 3) + layer("BN", "y", "z"), "Convolution"),
        (pool("x", "y") + norm("y"), "Pooling Scale"),
        (conv("x", "a", 3) + layer("BatchNorm", "a", "b") + layer("Eltwise", "a b", "y"), "Convolution Scale Eltwise"),
        (conv("x", "a", 3) + layer("TanH", "a", "b") + norm("a"), "Convolution TanH Scale"),
        (
            conv("x", "a", 3, extra=SHARED) + norm("a") + conv("x", "b", 3, extra=SHARED),
            "Convolution Scale Convolution",
        ),
        (
            conv("x", "y", 3) + in_place("BatchNorm", "y", "batch_norm_param { use_global_stats: false }"),
            "Convolution BatchNorm",
        ),
    ],
)
def test_folding(text, types):
    net, inputs = saved(IMAGE + text), {"x": drawn(2, 4, 6, 5)}
    convert(BOTH, "folded.caffemodel", fold=True)
    folded = loaded("folded")
    assert [each.type for each in folded.layers if each.type not in ("Input", "Split")] == types.split()
    assert_same(forward(folded, inputs), forward(net, inputs))


def test_batch_norms_factor_is_applied():
    net = saved(source("x", 1, 1) + layer("BatchNorm", "x", "y"))
    for blob, value in zip(net.params["y"], (2, 8, 2), strict=True):
        blob.data[...] = value
    net.save("net.caffemodel")
    convert(BOTH, "folded.caffemodel", fold=True)
    assert loaded("folded").forward(x=[[3]])["y"].item() == pytest.approx(1, abs=1e-5)


def trained(kind="SGD"):
    text = layer(
        "DummyData",
        "",
        "x t",
        "dummy_data_param { shape { dim: [2, 4, 6, 5] } shape { dim: [2, 2] } data_filler { value: 1 } }",
        "data",
    )
    write("net.prototxt", text + conv("x", "a/b", 3) + dense("a/b", "y", 2) + layer("EuclideanLoss", "y t", "loss"))
    text = f'net: "net.prototxt" type: "{kind}" base_lr: 0.001 momentum: 0.9 lr_policy: "fixed" snapshot_prefix: "run"'
    solver = netrun.get_solver(write("solver.prototxt", text))
    solver.step(2)
    solver.snapshot()
    return solver


def test_minerva_snapshots_carry_weights_and_momentum():
    solver = trained()
    convert("net.prototxt run_iter_2.solverstate", "prefix/snapshot1", to="minerva")
    own, history = (
        weights(solver.net),
        [
            blobs.to_array(blob).values
            for blob in schema.StoredState.FromString(Path("run_iter_2.solverstate").read_bytes()).history
        ],
    )
    want = {
        "a_b_weights": own["a/b", 0][:, :, ::-1, ::-1],
        "a_b_bias": own["a/b", 1],
        "y_weights": own["y", 0].T,
        "y_bias": own["y", 1],
        "a_b_weightdelta": -history[0][:, :, ::-1, ::-1],
        "a_b_biasdelta": -history[1],
        "y_weightdelta": -history[2].T,
        "y_biasdelta": -history[3],
    }
    assert {path.stem: path.read_bytes() for path in Path("prefix/snapshot1").iterdir()} == {
        name: values.tobytes() for name, values in want.items()
    }

    convert("net.prototxt prefix/snapshot1", "back/run.solverstate", iteration=2)
    resumed = netrun.get_solver("solver.prototxt")
    resumed.restore("back/run.solverstate")
    for each in solver, resumed:
        each.step(1)
    assert resumed.iter == 3
    assert_same(weights(resumed.net), weights(solver.net), tolerance=0)
    with pytest.raises(FileError, match="exists already"):
        convert("net.prototxt run_iter_2.caffemodel", "prefix/snapshot1", to="minerva")


def test_what_minerva_cannot_hold_is_refused():
    trained("Adam")
    with pytest.raises(FileError, match="only SGD's momentum"):
        convert("net.prototxt run_iter_2.solverstate", "out", to="minerva")
    saved(SMALL + conv("x", "a_b", 2) + in_place("PReLU", "y"))
    with pytest.raises(DefinitionError, match=r"(?s)2 layers.*'a_b': its files.*'y_PReLU': Minerva stores only"):
        convert(BOTH, "out", to="minerva")


def test_a_minerva_file_must_have_its_blobs_size():
    net = saved(SMALL)
    convert(BOTH, "out", to="minerva")
    convert("net.prototxt out", "back.caffemodel")
    assert_loads_as("back.caffemodel", net)
    Path("out/y_bias.dat").write_bytes(b"1234")
    with pytest.raises(FileError, match="y_bias.dat has 4 bytes, but 2 values take 8"):
        convert("net.prototxt out", "back.caffemodel")


def test_mean_files():
    np.save("mean.npy", np.float64(drawn(3, 5, 4)))
    convert("mean.npy", "mean.binaryproto")
    np.testing.assert_array_equal(blobs.read_mean("mean.binaryproto"), drawn(3, 5, 4))
    convert("mean.binaryproto", "back.npy")
    np.testing.assert_array_equal(np.load("back.npy"), drawn(3, 5, 4))
    np.save("mean.npy", drawn(8, 8, 3))
    with pytest.raises(FileError, match="channels x height x width"):
        convert("mean.npy", "mean.binaryproto")


def as_caffe_saves_it(model):
    """From training: with a data layer, a loss, a phase in every layer, and a Split."""
    _, product, scores = (schema.LayerParameter.FromString(each.SerializeToString()) for each in model.layer)
    del model.layer[:]
    model.layer.add(
        name="data",
        type="Data",
        top=["x", "label"],
        include=[{"phase": "TRAIN"}],
        data_param={"source": "gone", "batch_size": 9},
    )
    model.layer.add(name="x_data_0_split", type="Split", bottom=["x"], top=["x_data_0_split_0"])
    product.bottom[0] = "x_data_0_split_0"
    model.layer.extend([product, scores])
    model.layer.add(name="drop", type="Dropout", bottom=["y"], top=["y"])
    model.layer.add(name="loss", type="EuclideanLoss", bottom=["y", "label"], top=["loss"])
    for each in model.layer:
        each.phase = schema.TRAIN


def test_a_caffemodel_converts_without_its_prototxt():
    net, inputs = saved(SMALL), {"x": drawn(2, 4, 6, 5)}
    rewrite(as_caffe_saves_it)
    with pytest.raises(DefinitionError, match="--input-shape"):
        convert("net.caffemodel", "model.onnx")
    convert("net.caffemodel", "model.onnx", input_shapes={0: (1, 4, 6, 5)})
    assert_same(execute("model.onnx", inputs, ["y"]), forward(net, inputs))


def test_a_forks_field_is_not_taken_for_one_of_caffes():
    saved(IMAGE + conv("x", "c", 2) + layer("Upsample", "c", "y"))
    rewrite(lambda model: model.layer[2].MergeFromString(b"\xca\x08\x02\x08\x03"))  # SegNet's, at embed_param's number
    with pytest.raises(DefinitionError, match="field 137"):
        convert("net.caffemodel", "model.onnx")


def test_a_forks_fields_need_the_prototxt():
    saved(SMALL)
    rewrite(lambda model: model.layer[2].MergeFromString(b"\xd2\x0c\x02\x08\x01"))  # SSD's permute_param
    with pytest.raises(DefinitionError, match="layer 'y': only its prototxt can tell what its field 202 means"):
        convert("net.caffemodel", "model.onnx")
    convert(BOTH, "model.onnx")
    convert("net.caffemodel", "arrays.npz")
    convert("arrays.npz", "bare.caffemodel")
    assert set(read_weights("bare.caffemodel")) == {"a/b", "y"}
    with pytest.raises(FileError, match="give the prototxt too"):
        convert("bare.caffemodel", "model.onnx")


@pytest.mark.parametrize(
    ("files", "output", "options", "message"),
    [
        (BOTH, "model.tflite", {}, "names no format"),
        (BOTH, "model.solverstate", {"fold": True}, "--fold"),
        (BOTH, "model.npy", {}, "cannot become npy"),
        (BOTH, "model.safetensors", {"to": "pytorch"}, "choose another suffix"),
        (BOTH, "model.onnx", {"random_weights": True}, "takes a prototxt alone"),
        ("net.prototxt", "model.npz", {}, "give the net's weights"),
        ("net.caffemodel net.caffemodel", "model.npz", {}, "give only one"),
        ("net.prototxt missing.caffemodel", "model.onnx", {}, "cannot read missing.caffemodel"),
        (BOTH, "net.prototxt/model.onnx", {}, "cannot write"),
    ],
)
def test_impossible_requests(files, output, options, message):
    saved(SMALL)
    with pytest.raises(NetrunError, match=message):
        convert(files, output, **options)


def test_the_command():
    saved(SMALL)
    command = [sys.executable, "-m", "netrun", "convert", *BOTH.split(), "--input-shape", "1,4,6,5", "-o", "a b.onnx"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert printed[:2] == ["Wrote a b.onnx", "The input 'x' is batch x 4 x 6 x 5"]
    assert printed[2].startswith("Checked: the largest difference is ")
