"""`netrun python` and `netrun caffe-root`, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from netrun import system
from netrun.pycaffe.io import array_to_blobproto
from netrun.workflows.caffe_shim.caffe_root import write_root
from tests.helpers import build, data, pool, project, source, write

NETRUN = [sys.executable, "-m", "netrun"]
IMPORTS = """
import caffe.proto.caffe_pb2
import caffe.draw
from caffe import layers as L, params as P
from caffe.coord_map import crop
from caffe.io import caffe_pb2
from caffe import *
import netrun, netrun.pycaffe.draw
assert caffe is netrun and Net is netrun.Net and L is netrun.layers and caffe.draw is netrun.pycaffe.draw
assert caffe_pb2 is caffe.proto.caffe_pb2 and P.Pooling is caffe_pb2.PoolingParameter
print("same")
"""


def call(*command, status=0, path=None, **options):
    folders = filter(None, [path, os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == status, done.stderr
    return done


def built(name):
    return Path(name + system.SCRIPT_SUFFIXES[-1])


def unbuilt_caffe():
    Path("unbuilt/python/caffe").mkdir(parents=True)
    write("unbuilt/python/caffe/__init__.py", "from ._caffe import Net\n")
    return "import sys\nsys.path.insert(0, 'unbuilt/python')\n"


def test_importing_netrun_is_light_and_leaves_the_name_caffe_alone():
    script = "import sys, netrun.cli; print(*{'caffe', 'numpy', 'google.protobuf'} & set(sys.modules))"
    assert call(sys.executable, "-c", script).stdout == "\n"


def test_install_displaces_another_caffe_and_can_be_repeated():
    Path("caffe").mkdir()
    write("caffe/draw.py", "")
    script = "import sys, caffe.draw, netrun.alias\nnetrun.alias.install()\nfinders = list(sys.meta_path)\n"
    script += "netrun.alias.install()\nassert sys.meta_path == finders\n"
    assert call(sys.executable, "-c", script + IMPORTS).stdout == "same\n"


def test_a_script_gets_netrun_even_with_an_unbuilt_caffe_on_its_path():
    assert call(*NETRUN, "python", write("script.py", unbuilt_caffe() + IMPORTS)).stdout == "same\n"


def test_a_script_has_its_own_arguments_folder_input_and_status():
    Path("code").mkdir()
    write("code/beside.py", "")
    write("code/run.py", "import json, sys, beside\nprint(json.dumps([__name__, input(), *sys.argv]))\nsys.exit(3)")
    arguments = ["code/run.py", "--help", "-h", "--", "a b"]
    done = call(*NETRUN, "python", "-u", *arguments, status=3, input="typed")
    assert json.loads(done.stdout) == ["__main__", "typed", *arguments]


def test_a_scripts_workers_get_netrun():
    script = """import caffe, multiprocessing
def name(): return caffe.__name__
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(name).get(60))
"""
    assert call(*NETRUN, "python", write("script.py", unbuilt_caffe() + script)).stdout == "netrun\n"


def test_the_users_own_sitecustomize_still_runs():
    Path("site").mkdir()
    write("site/sitecustomize.py", "MINE = True")
    done = call(*NETRUN, "python", "-c", "import caffe, sitecustomize; print(sitecustomize.MINE)", path="site")
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    ("code", "old"),
    [
        ("print 'loss', 1", True),
        ("if True: print 'loss %f' % x.y[0],", True),
        *[("try: pass\nexcept OSError, error: pass", True)] * (sys.version_info < (3, 14)),  # which takes it again
        ("raise ValueError, 'bad'", True),
        ("import sys; print >> sys.stderr, 'bad'", True),
        ("xrange(3)", True),
        ("import cPickle", True),
        ("{}.iteritems()", True),
        ("print('loss'", False),
        ("x = = 'print this'", False),
        ("undefined", False),
    ],
)
def test_python_2_is_called_by_its_name(code, old):
    write("helper.py", code + "\n")
    said = call(*NETRUN, "python", write("script.py", "import helper"), status=1).stderr
    assert 'helper.py", line' in said
    assert said.endswith("helper.py is written for Python 2; convert it to Python 3 first\n") == old


def test_a_python_2_script_is_named():
    assert "old.py is written for Python 2" in call(*NETRUN, "python", write("old.py", "print 1"), status=1).stderr


def test_a_root_stands_in_for_a_built_caffe():
    for _ in range(2):
        assert (
            system.setting_line("CAFFE_ROOT", str(Path("my caffe").resolve()))
            in call(*NETRUN, "caffe-root", "my caffe").stdout
        )
    assert call(sys.executable, "-c", IMPORTS, path="my caffe/python").stdout == "same\n"
    call(built("my caffe/build/tools/caffe"), "train", f"--solver={project('max_iter: 2')}")
    assert Path("out/run_iter_2.caffemodel").exists()


@pytest.mark.parametrize("tool", ["caffe", "compute_image_mean", "convert_imageset", "extract_features"])
@pytest.mark.posix
def test_tools_pass_their_arguments_to_a_python_at_any_path(tool, tmp_path, monkeypatch):
    python = tmp_path / "it's a $(python)"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    write_root("root")
    for name in tool, f"{tool}.bin":
        passed = call(f"root/build/tools/{name}", "-flag", "a b").stdout.splitlines()
        assert passed == ["-m", "netrun", *[tool] * (tool != "caffe"), "-flag", "a b"]


@pytest.mark.posix
def test_a_root_never_replaces_anothers_files():
    unbuilt_caffe()
    Path("unbuilt/build/tools").mkdir(parents=True)
    Path("unbuilt/build/tools/caffe").symlink_to("gone")
    before = sorted(Path().rglob("*"))
    said = call(*NETRUN, "caffe-root", "unbuilt", status=1).stderr
    assert "did not write unbuilt/python/caffe/__init__.py, unbuilt/build/tools/caffe;" in said
    assert sorted(Path().rglob("*")) == before
    assert Path("unbuilt/python/caffe/__init__.py").read_text() == "from ._caffe import Net\n"


def test_a_root_that_cannot_be_written_says_why():
    assert (
        f"cannot write in {Path('file/root')}"
        in call(*NETRUN, "caffe-root", write("file", "") + "/root", status=1).stderr
    )


def test_a_checkout_of_caffe_becomes_a_root_and_keeps_its_files():
    Path("checkout/python/caffe").mkdir(parents=True)
    start = "from .pycaffe import Net, Timer\nfrom ._caffe import __version__\nfrom . import io\n"
    write("checkout/python/caffe/__init__.py", start)
    write("checkout/python/caffe/pycaffe.py", "from ._caffe import Net\n")
    for _ in range(2):
        write_root("checkout")
    assert call(sys.executable, "-c", IMPORTS, path="checkout/python").stdout == "same\n"
    assert Path("checkout/python/caffe/__init__.py").read_text() == start


def test_the_tutorials_programs_make_their_databases():
    write_root("root")
    digits = np.arange(6, dtype="u1")
    Path("images").write_bytes(np.array([2051, 6, 2, 2], ">i4").tobytes() + digits.repeat(4).tobytes())
    Path("labels").write_bytes(np.array([2049, 6], ">i4").tobytes() + (digits % 2).tobytes())
    for number, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        Path(f"{name}.bin").write_bytes(bytes([number]) * 3073)
    call(built("root/build/examples/mnist/convert_mnist_data"), "images", "labels", "mnist", "--backend=lmdb")
    call(built("root/build/examples/siamese/convert_mnist_siamese_data"), "images", "labels", "pairs")
    call(built("root/build/examples/cifar10/convert_cifar_data"), ".", ".", "lmdb")
    mnist, pairs, cifar = (build(data(name, 5)).forward() for name in ("mnist", "pairs", "cifar10_train_lmdb"))
    assert (mnist["data"][:, 0, 1, 1].tolist(), mnist["label"].tolist()) == ([0, 1, 2, 3, 4], [0, 1, 0, 1, 0])
    assert (pairs["label"] == np.equal(*(pairs["data"][..., 0, 0] % 2).T)).all()
    assert cifar["data"][:, 2, 31, 31].tolist() == cifar["label"].tolist() == [1, 2, 3, 4, 5]


def test_a_script_has_the_names_that_numpy_has_removed():
    script = """import sys, caffe
assert "numpy" not in sys.modules
import numpy as np
pixels = np.fromstring(b"ab", np.uint8)
pixels += 1
print(pixels.astype(np.float), np.product(np.fromstring("2 3", np.int, sep=" ")), np.Inf)
"""
    assert call(*NETRUN, "python", "-c", script).stdout == "[98. 99.] 6 inf\n"


def test_the_classification_example_takes_off_the_means_colour():
    write_root("root")
    text = source("x", 10, 3, 2, 2) + pool("x", "y", "pool: AVE global_pooling: true")
    build(text).save("w.caffemodel")
    write("deploy.prototxt", text), write("labels.txt", "blue\ngreen one\nred\n")
    Path("mean.binaryproto").write_bytes(array_to_blobproto(np.arange(12).reshape(1, 3, 1, 4)).SerializeToString())
    Path("a.ppm").write_bytes(b"P6 1 1 255\n" + bytes([10, 30, 20]))
    program = built("root/build/examples/cpp_classification/classification")
    command = [program, "deploy.prototxt", "w.caffemodel", "mean.binaryproto", "labels.txt"]
    lines = [
        "---------- Prediction for ./a.ppm ----------",
        '24.5000 - "green one"',
        '18.5000 - "blue"',
        '0.5000 - "red"',
    ]
    assert call(*command, "./a.ppm").stdout.splitlines() == lines
    assert "labels.txt: its image cannot be decoded" in call(*command, "labels.txt", status=1).stderr
