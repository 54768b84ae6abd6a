from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from netrun import NetrunError
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net, read_solver
from netrun.formats.weights.caffemodel import read_weights
from netrun.workflows.upgrade import upgrade
from tests.helpers import write

V0 = """name: "old"
layers { layer { name: "d" type: "images" source: "s" batchsize: 2 shuffle_images: true
                 cropsize: 5 meanfile: "m" } top: "x" }
layers { layer { name: "p" type: "padding" pad: 2 } bottom: "x" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 4 kernelsize: 3 biasterm: false weight_filler { std: 2 }
                 blobs_lr: [1, 2] weight_decay: 0 } bottom: "padded" top: "c" }
layers { layer { name: "m" type: "pool" pool: AVE kernelsize: 2 stride: 2 } bottom: "c" top: "m" }
layers { layer { name: "w" type: "window_data" det_context_pad: 16 det_crop_mode: "square" } top: "w" }
layers { layer { name: "o" type: "hdf5_output" hdf5_output_param { file_name: "f" } } bottom: "m" bottom: "w" }
"""
TODAY = """name: "old"
layer { name: "d" type: "ImageData" top: "x" image_data_param { source: "s" batch_size: 2 shuffle: true }
        transform_param { crop_size: 5 mean_file: "m" } }
layer { name: "c" type: "Convolution" bottom: "x" top: "c" param { lr_mult: 1 decay_mult: 0 } param { lr_mult: 2 }
        convolution_param { num_output: 4 kernel_size: 3 pad: 2 bias_term: false weight_filler { std: 2 } } }
layer { name: "m" type: "Pooling" bottom: "c" top: "m" pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layer { name: "w" type: "WindowData" top: "w" window_data_param { context_pad: 16 crop_mode: "square" } }
layer { name: "o" type: "HDF5Output" bottom: "m" bottom: "w" hdf5_output_param { file_name: "f" } }
"""


def parsed(text, kind=schema.NetParameter):
    return text_format.Parse(text, kind())


def test_a_v0_net_reads_as_todays_and_keeps_its_lines():
    net = read_net(write("net.prototxt", V0))
    assert net.message == parsed(TODAY)
    assert net.place(2) == "net.prototxt:7: layer 'm'"


def test_an_option_of_another_type_is_reported(logged):
    assert read_net(write("net.prototxt", V0.replace("pool: AVE", "pool: AVE group: 2"))).message == parsed(TODAY)
    assert "Layer 'm': a pool layer ignores group" in logged.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"conv"', '"relu"', "layer 'c': only a conv or pool layer .* can follow a padding layer"),
        ('"pool"', '"pol"', "layer 'm': unknown V0 layer type 'pol'; did you mean 'pool'"),
        ('name: "old"', 'layers { name: "r" type: RELU }', "layer 'r': the net mixes the V0 and V1"),
        ('top: "padded"', "", "a padding layer has one bottom and one top"),
    ],
)
def test_faults_in_a_v0_net(old, new, message):
    with pytest.raises(NetrunError, match=f"net.prototxt: .*{message}"):
        read_net(write("net.prototxt", V0.replace(old, new)))


def test_the_old_solver_type():
    assert read_solver(write("solver", "solver_type: RMSPROP")).message == schema.SolverParameter(type="RMSProp")
    with pytest.raises(NetrunError, match="solver:2: give either type or the old solver_type"):
        read_solver(write("solver", 'type: "Adam"\nsolver_type: ADAM'))


def test_a_solver_is_rewritten_with_the_nets_inside_it():
    upgrade(
        write("old", f"# a net\ndebug_info: true solver_type: ADAM net_param {{ {V0} }} test_net_param {{ {V0} }}"),
        "new",
    )
    expected = f'debug_info: true type: "Adam" net_param {{ {TODAY} }} test_net_param {{ {TODAY} }}'
    assert parsed(Path("new").read_text(), schema.SolverParameter) == parsed(expected, schema.SolverParameter)


def test_rewriting_in_place_keeps_every_original():
    write("net.old", "an earlier one")
    assert upgrade(write("net", V0), "./net") == (True, Path("net.old-2"))
    assert parsed(Path("net").read_text()) == parsed(TODAY)
    assert (Path("net.old").read_text(), Path("net.old-2").read_text()) == ("an earlier one", V0)


def test_a_current_file_keeps_its_comments():
    assert upgrade(write("net", "# mine\n" + TODAY)) == upgrade("net", "copy") == (False, None)
    assert {path.name: path.read_text() for path in Path().iterdir()} == dict.fromkeys(
        ["net", "copy"], "# mine\n" + TODAY
    )


@pytest.mark.parametrize(
    "layer", ['layer { name: "ip" type: "innerproduct" BLOB }', 'name: "ip" type: INNER_PRODUCT BLOB']
)
def test_a_caffemodel_keeps_its_weights(layer):
    blob = "blobs { num: 1 channels: 1 height: 1 width: 2 data: [1.1, 2.2] }"
    Path("old").write_bytes(parsed(f'input: "x" layers {{ {layer.replace("BLOB", blob)} }}').SerializeToString())
    upgrade("old", "new")
    assert schema.NetParameter.FromString(Path("new").read_bytes()) == parsed(
        f'layer {{ name: "ip" type: "InnerProduct" {blob} }}'
    )
    np.testing.assert_array_equal(read_weights("new")["ip"][0].values, read_weights("old")["ip"][0].values)


@pytest.mark.parametrize(
    ("content", "message"), [(V0[:-9], "net:9"), ("\x01\x02", "not a caffemodel"), ("# no", "no layers")]
)
def test_a_failure_writes_nothing(content, message):
    with pytest.raises(NetrunError, match=message):
        upgrade(write("net", content))
    assert [path.read_text() for path in Path().iterdir()] == [content]
