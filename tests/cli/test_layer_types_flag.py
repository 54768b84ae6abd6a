"""`--layer-types` gives the commands a user's own layers."""

import subprocess
import sys
from pathlib import Path

import pytest

from netrun.errors import FileError
from netrun.workflows.user_layers import load_layer_types
from tests.helpers import dense, layer, write

OWN = """
from netrun.layer_types import LayerType
from netrun.plan import ops
from beside import LIMIT

print("loaded")

class HardTanH(LayerType):
    def emit(self, net, x):
        return net.apply(ops.Clip(-LIMIT, LIMIT), x)
"""
NET = (
    layer("DummyData", "", "x t", "dummy_data_param { shape { dim: [2, 3] } data_filler { value: 1 } }")
    + dense("x", "y", 3)
    + layer("HardTanH", "y", "z")
    + layer("EuclideanLoss", "z t", "loss")
)


def call(words):
    return subprocess.run([sys.executable, "-m", "netrun", *words.split()], capture_output=True, text=True)


def test_commands_and_their_ranks_run_the_file_once_and_only_when_asked():
    Path("own").mkdir()
    write("own/random.py", OWN)  # it must not hide the library of that name
    write("own/beside.py", "LIMIT = 1")
    write("net.prototxt", NET)
    write("solver.prototxt", 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 2 solver_mode: CPU')
    assert call("summary net.prototxt").returncode == 1
    done = call("summary net.prototxt --layer-types own/random.py --layer-types ./own/random.py")
    assert (done.returncode, done.stdout.count("loaded")) == (0, 1), done.stderr
    done = call("train solver.prototxt --workers 2 --layer-types own/random.py")
    assert (done.returncode, done.stdout.count("loaded")) == (0, 2), done.stderr
    assert Path("solver_iter_2.caffemodel").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read own.py"), (b"\nclass A(\n", "own.py:2: this is not Python"), (b"\1\0", "this is not Python")],
)
def test_a_bad_file_is_named(content, message):
    if content:
        Path("own.py").write_bytes(content)
    with pytest.raises(FileError, match=message):
        load_layer_types(["own.py"])
