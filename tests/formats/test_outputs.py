"""Every command keeps to the one policy of formats/outputs.py: nothing that netrun did not just make is destroyed."""

import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import click
import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun import NetrunError
from netrun.cli import netrun as group
from netrun.formats import outputs
from netrun.workflows import demo
from netrun.workflows.datasets.listing import images_under
from tests.helpers import conv, layer, project, source, write
from tests.pictures import write_image

NET = "net.prototxt w.caffemodel"
# Each command's ways of being called. OUT stands for the name of an output, before its suffix.
CALLS = {
    "caffe-root": ["OUT"],
    "classification": [],  # it only prints
    "compare": [],  # it only prints
    "compute_image_mean": ["train_lmdb OUT.binaryproto"],
    "convert": [
        "net.prototxt -o OUT.prototxt",
        f"{NET} -o OUT.safetensors",
        "net.prototxt w.solverstate --fold -o OUT.caffemodel",
        "deploy.prototxt --random-weights --to minerva -o OUT",
        "mean.npy -o OUT.binaryproto",
    ],
    "convert_cifar_data": [". . lmdb"],
    "convert_mnist_data": ["images labels OUT"],
    "convert_mnist_siamese_data": ["images labels OUT"],
    "convert_imageset": ["./ list.txt OUT"],
    "dataset": ["list.txt OUT"],
    "demo": ["OUT"],
    "device_query": [],
    "draw": ["net.prototxt -o OUT.dot"],
    "extract_features": ["w.caffemodel net.prototxt scores OUT 1 lmdb"],
    "features": [f"{NET} scores OUT.npy", f"{NET} scores OUT.h5", f"{NET} scores OUT"],
    "finetune": [f"{NET} photos -o OUT --epochs 1"],
    "gradcheck": ["net.prototxt --layer scores --samples 1"],
    "mean": ["train_lmdb OUT.npy"],
    "models": ["lenet OUT"],
    "plot": ["log.csv -o OUT.svg"],
    "predict": [f"{NET} a.png"],
    "python": [],  # the script's writes are its own
    "summary": [NET],
    "test": [f"{NET} --confusion-file OUT.csv --labels names.csv", "dumping.prototxt w.caffemodel"],
    "time": ["dumping.prototxt --iterations 1"],
    "train": [
        "solver.prototxt --keep 1",
        "solver.prototxt --resume --keep 1",
        "solver.prototxt -snapshot w.solverstate",
    ],
    "upgrade": ["old.prototxt OUT.prototxt", "old.prototxt"],
    "visualize filters": [f"{NET} -o OUT.png"],
    "visualize heatmap": [f"{NET} a.png -o OUT.png"],
    "visualize patches": [f"{NET} a.png --count 1 -o OUT.png"],
    "vocabulary": [],  # it only prints
}
DESTRUCTIVE = re.compile(
    r"(\.(unlink|rmtree|rmdir)|os\.(remove|replace|rename)\w*|shutil\.move|"
    r"(path|place|partial|file|folder)\.(rename|replace(?!\(\S+, )))\("  # str.replace takes two arguments
)


def commands(parent=group):
    for name, command in parent.commands.items():
        yield from (f"{name} {inner}" for inner in commands(command)) if isinstance(command, click.Group) else [name]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def call(line):
    """Returns whether it succeeded. Any failure must be one of netrun's own errors."""
    try:
        return not CliRunner().invoke(group, shlex.split(line), catch_exceptions=False).exit_code
    except NetrunError:
        return False


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.setattr(demo, "ITERATIONS", 1)
    solver = netrun.get_solver(project('max_iter: 2 snapshot: 1 snapshot_prefix: "w"'))
    solver.snapshot()
    shutil.copy("w_iter_0.caffemodel", "w.caffemodel"), shutil.move("w_iter_0.solverstate", "w.solverstate")
    project("max_iter: 2 snapshot: 1")
    dump = layer("HDF5Output", "scores label", "", 'hdf5_output_param { file_name: "dump.h5" }', name="dump")
    write("dumping.prototxt", Path("net.prototxt").read_text() + dump)
    write("deploy.prototxt", source("x", 1, 1, 3, 3) + conv("x", "y", 1))
    write("old.prototxt", 'input: "x" input_dim: [1, 1, 1, 1] layers { name: "y" type: RELU bottom: "x" top: "y" }')
    write("log.csv", "iteration,loss\n0,1\n"), write("list.txt", "a.png 0\n"), write("names.csv", "a\nb\nc\n")
    write_image("a.png", np.zeros((8, 8, 3), np.uint8))
    for name in "ab":
        Path("photos", name).mkdir(parents=True)
        shutil.copy("a.png", f"photos/{name}/1.png"), shutil.copy("a.png", f"photos/{name}/2.png")
    np.save("mean.npy", np.zeros((3, 8, 8), "f"))
    Path("images").write_bytes(np.array([2051, 1, 1, 1], ">i4").tobytes() + b"a")
    Path("labels").write_bytes(np.array([2049, 1], ">i4").tobytes() + b"\1")
    for name in "test_batch", *(f"data_batch_{number}" for number in range(1, 6)):
        Path(f"{name}.bin").write_bytes(bytes(3073))
    return contents()


def test_every_command_is_listed():
    assert sorted(commands()) == sorted(CALLS)


@pytest.mark.parametrize("line", [f"{name} {words}" for name, calls in CALLS.items() for words in calls])
def test_a_command_destroys_no_file_that_has_an_outputs_name(line, inputs):
    if line.startswith(("plot", "visualize")):
        pytest.importorskip("matplotlib")
    assert call(line.replace("OUT", "made"))
    assert set(inputs.values()) <= set(contents().values())
    made = contents().keys() - inputs.keys()
    for path in made:
        path.write_text(f"someone's only copy of {path}")
    before = contents()
    call(line.replace("OUT", "made"))
    assert set(before.values()) <= set(contents().values())
    assert not list(Path().rglob(".*"))

    # An input stays where it is, even when it is named as the output.
    for word in line.split()[1:] if "OUT" in line else ():
        if Path(word).is_file() and line.endswith(Path(word).suffix) and not line.startswith("upgrade"):
            call(" ".join(word if each.startswith("OUT") else each for each in line.split()))
            assert Path(word).read_bytes() == inputs[Path(word)]


@pytest.mark.parametrize(
    "line",
    [
        "convert net.prototxt w.solverstate -o w_iter_0.caffemodel",
        "features table.prototxt w.caffemodel scores table.h5",
        "mean train_lmdb train_lmdb/data.mdb",
        "upgrade net.prototxt solver.prototxt",
    ],
)
def test_an_input_that_is_named_indirectly_or_by_a_slip_is_refused(line, inputs):
    h5py.File("table.h5", "w").close()
    options = f'include {{ phase: TRAIN }} hdf5_data_param {{ source: "{write("tables", "table.h5")}" batch_size: 1 }}'
    write("table.prototxt", Path("net.prototxt").read_text() + layer("HDF5Data", "", "more", options))
    before = contents()
    with pytest.raises(NetrunError, match=r"is also an input|exists already"):
        CliRunner().invoke(group, line.split(), catch_exceptions=False)
    assert contents() == before


def test_only_the_policy_moves_or_deletes_files():
    package, found = Path(netrun.__file__).parent, []
    for path in sorted(set(package.rglob("*.py")) - {Path(outputs.__file__)}):
        lines = enumerate(path.read_text("utf-8").splitlines(), 1)
        found += (f"{path}:{number}" for number, line in lines if DESTRUCTIVE.search(line))
    assert not found


@pytest.mark.posix
def test_an_earlier_file_is_kept_once_and_hands_on_its_permissions():
    Path(write("out", "earlier")).chmod(0o600)
    for _ in range(2):
        outputs.write_output("out", b"new")
    assert contents() == {Path("out"): b"new", Path("out.previous-1"): b"earlier"}
    assert stat.S_IMODE(Path("out").stat().st_mode) == 0o600
    Path("out").chmod(0o400)
    with pytest.raises(NetrunError, match="write-protected"):
        outputs.write_whole("out", b"newer")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_pipes_and_links_stay_what_they_are():
    os.mkfifo("pipe")
    Path("link").symlink_to(write("file", "earlier"))
    with Path("pipe").open("r+b", buffering=0) as reader:
        for name in "pipe", "link":
            outputs.write_output(name, b"new")
        assert (reader.read(9), Path("pipe").is_fifo(), Path("link").is_symlink()) == (b"new", True, True)
    assert (Path("file").read_text(), Path("file.previous-1").read_text()) == ("new", "earlier")


@pytest.mark.posix
def test_linked_folders_of_images_are_followed_or_reported():
    for name in "photos/a.png", "store/b.png":
        Path(name).parent.mkdir(), write(name, "")
    Path("photos/more").symlink_to("../store"), Path("store/back").symlink_to("../photos")
    assert images_under(Path("photos")) == ["a.png", "more/b.png"]
    Path("photos/gone").symlink_to("unmounted")
    with pytest.raises(NetrunError, match="photos/gone links to unmounted, which does not exist"):
        images_under(Path("photos"))


def test_onnx_runtime_is_told_before_it_loads_to_report_nothing():
    write("onnxruntime.py", "import os; print(os.environ['ORT_DISABLE_TELEMETRY'])")
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0", "PYTHONPATH": str(Path(netrun.__file__).parents[1])}
    code = "from netrun.extras import extra; extra('onnxruntime')"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "1"
