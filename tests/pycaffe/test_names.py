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
    for name in set(netrun._caffe.__all__) - {"BlobVec"}:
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
