"""What scripts find under each name."""

import importlib
import logging
import pickle
import re
from pathlib import Path

import pytest
from google.protobuf import text_format
from netrun.proto import caffe_pb2

import netrun
from netrun import alias


@pytest.mark.parametrize("name", [*alias.PYCAFFE_MODULES, "proto.caffe_pb2"])
def test_a_short_name_gives_the_module_itself(name):
    module = importlib.import_module(f"netrun.{name}")
    assert module is importlib.import_module(f"netrun.pycaffe.{name}")
    assert module.__spec__.name == f"netrun.pycaffe.{name}"


def test_every_listed_name_exists():
    assert [name for name in dir(netrun) if not hasattr(netrun, name)] == []
    with pytest.raises(ModuleNotFoundError, match="netrun.proto.other"):
        importlib.import_module("netrun.proto.other")


def test_the_compiled_modules_names_are_netruns():
    for name in [name for name in netrun._caffe.__all__ if not name.endswith(("Vec", "Parameter"))]:
        assert getattr(netrun._caffe, name) is getattr(netrun, name)
    assert netrun._caffe.BlobVec() == []
    assert {"Convolution", "Python", "Split"} < set(netrun.layer_type_list())


def test_init_log_sets_the_level(logged):
    netrun.init_log(2)
    assert logging.getLogger("netrun").level == logging.ERROR


def test_caffe_pb2_has_every_message_enum_and_constant():
    schema = (Path(__file__).parents[2] / "proto/caffe.proto").read_text()
    for name in re.findall(r"^(?:message|enum) (\w+)", schema, re.MULTILINE):
        assert getattr(caffe_pb2, name).DESCRIPTOR.full_name == f"caffe.{name}"
    assert (caffe_pb2.TRAIN, caffe_pb2.Phase.Value("TEST"), caffe_pb2.Phase.Name(0)) == (0, 1, "TRAIN")
    assert (caffe_pb2.PoolingParameter.AVE, caffe_pb2.SolverParameter.SolverMode.Name(1)) == (1, "GPU")


def test_messages_are_parsed_printed_and_pickled():
    net = text_format.Merge('layer { name: "a" pooling_param { pool: AVE } }', caffe_pb2.NetParameter())
    assert isinstance(net.layer[0], caffe_pb2.LayerParameter)
    assert "pool: AVE" in str(net)
    assert pickle.loads(pickle.dumps([net, net.layer[0].pooling_param])) == [net, net.layer[0].pooling_param]


# The public names of Caffe's own modules, but for `six`, which is there only if it is installed.
EXPORTED = {
    "": "classifier detector io net_spec proto pycaffe __version__",
    "pycaffe": "Net SGDSolver NesterovSolver AdaGradSolver RMSPropSolver AdaDeltaSolver AdamSolver NCCL Timer "
    "OrderedDict caffe izip_longest np",
    "_caffe": "BlobVec BoolVec DtypeVec IntVec LayerVec NetVec RawBlobVec StringVec LayerParameter SolverParameter",
    "io": "Transformer caffe_pb2 np resize skimage zoom",
    "classifier": "Classifier caffe np",
    "detector": "Detector caffe np os",
    "coord_map": "AxisMismatchException L PASS_THROUGH_LAYERS UndefinedMapException conv_params crop_params np",
    "net_spec": "Counter Function Layers OrderedDict Parameters Top assign_proto caffe_pb2 param_name_dict protobuf",
    "draw": "BLOB_STYLE LAYER_STYLE_DEFAULT NEURON_LAYER_STYLE caffe_pb2 choose_color_by_layertype get_edge_label "
    "get_layer_label get_layer_lr_mult get_pooling_types_dict pydot",
}


@pytest.mark.parametrize("name", EXPORTED)
def test_what_pycaffe_exports_is_in_the_same_place(name):
    module = importlib.import_module(f"netrun.{name}".rstrip("."))
    assert [each for each in EXPORTED[name].split() if not hasattr(module, each)] == []
    assert not hasattr(module, "absent")


def test_the_helpers_give_what_pycaffes_do():
    spec, draw = netrun.net_spec, netrun.draw
    assert netrun.pycaffe.Net is netrun.Net
    assert isinstance(netrun.NCCL.new_uid(), bytes)
    assert spec.param_name_dict()["InnerProduct"] == "inner_product"
    assert draw.get_pooling_types_dict() == {0: "MAX", 1: "AVE", 2: "STOCHASTIC"}
    layer = caffe_pb2.LayerParameter(type="Convolution")
    spec.assign_proto(layer, "convolution_param", {"num_output": 4, "pad": True})
    spec.assign_proto(layer, "param", [caffe_pb2.ParamSpec(lr_mult=3)])
    assert (layer.convolution_param.pad, draw.get_layer_lr_mult(layer), draw.get_edge_label(layer)) == (
        [1],
        (3, 1),
        '"4"',
    )
    image = netrun.layers.Input()
    large = netrun.layers.Deconvolution(image, num_output=1, kernel_size=4, stride=2, dilation=2, pad=1)
    assert netrun.coord_map.conv_params(large.fn) == (1, 2, 7, 1)
    assert netrun.coord_map.coord_map_from_to(image, large) == (1, 2, 2)
    assert netrun.coord_map.crop_params(netrun.layers.Crop(large, image, offset=3).fn) == (2, 3)


def test_the_private_names_that_scripts_use():
    assert netrun.net_spec._param_names["Pooling"] == "pooling"
    assert (netrun.pycaffe._Net_forward, netrun.pycaffe._Net_batch) == (netrun.Net.forward, netrun.Net._batch)
    image = netrun.layers.Input()
    first, second = netrun.layers.ReLU(image), netrun.layers.ReLU(image)
    written, names, counts = {}, {image: "image"}, {}
    first.fn._to_proto(written, names, counts)
    earlier = written[image.fn]
    second._to_proto(written, names, counts)
    wiring = [(layer.name, layer.bottom) for layer in written.values()]
    assert wiring == [("image", []), ("ReLU1", ["image"]), ("ReLU2", ["image"])]
    assert written[image.fn] is earlier
    assert netrun.io.blobprotovector_str_to_arraylist(str=b"") == []
