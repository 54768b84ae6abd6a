import re
import shlex
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from netrun import NetrunError
from netrun.cli import netrun
from netrun.data.database import open_database
from netrun.formats.datasets import datum
from netrun.formats.datasets.images import decode, read
from netrun.formats.weights.blobs import read_mean
from tests.cli.test_commands import on_terminal
from tests.helpers import build, data, database, dense, layer, write
from tests.pictures import resized, write_image

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 6, 8, 3)).astype(np.uint8)
IMAGES = PIXELS.transpose(0, 3, 1, 2)
NAMES = [f"{'cat' if number < 25 else 'wild dog'}/{number:02}.png" for number in range(40)]
LABELS = [0] * 25 + [1] * 15
LIST = "".join(f"{name} {label}\n" for name, label in zip(NAMES, LABELS, strict=True))


@pytest.fixture(autouse=True)
def pictures(fresh_start):
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        write_image(f"images/{name}", pixels)
    write("list.txt", LIST)


def call(line):
    result = CliRunner().invoke(netrun, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def stored(name):
    """Keys, images and labels."""
    records = [(key.decode(), *datum.decode(value)) for key, value in open_database(Path(name)).items()]
    return [list(column) for column in zip(*records, strict=True)]


@pytest.mark.parametrize(
    "line",
    [
        "dataset list.txt db --root images",
        "dataset list.txt db --root images --encode-type bmp --check-size",
        "dataset images db --no-shuffle --encoded",
        "convert_imageset -noshuffle images/ --gray=false list.txt db --logtostderr=1 -backend lmdb",
    ],
)
def test_images_become_records(line):
    assert call(line) == "Wrote 40 records to db\n"
    np.testing.assert_equal(stored("db"), [[f"{n:08}_{name}" for n, name in enumerate(NAMES)], list(IMAGES), LABELS])


def test_the_originals_switches():
    call("convert_imageset --resize_height=3 -resize_width 5 --shuffle -gray images/ list.txt db")
    keys, images, labels = stored("db")
    assert labels != LABELS and sorted(key[9:] for key in keys) == NAMES
    for key, image in zip(keys, images, strict=True):
        np.testing.assert_array_equal(image[0], resized(decode(read(f"images/{key[9:]}"), False)[0], 3, 5))


def test_encoded_files_are_kept_unless_their_channels_differ():
    write_image("grey.jpg", PIXELS[0, ..., 0])
    write_image("colour.JPEG", PIXELS[0])
    call(f"dataset {write('list.txt', 'grey.jpg 0' + chr(10) + 'colour.JPEG 1')} db --encoded")
    assert [image.shape for image in stored("db")[1]] == [(3, 6, 8)] * 2
    assert Path("colour.JPEG").read_bytes() in list(open_database(Path("db")).items())[1][1]


def test_class_folders_are_shuffled_and_can_share_their_labels():
    write("images/cat/notes.txt", "no image")
    write("images/cat/._00.png", "no image")
    call("dataset images db")
    assert sorted(labels := stored("db")[2]) == LABELS != labels
    assert Path("db/classes.txt").read_text() == "cat\nwild dog\n"
    Path("images/cat").rename("cat")
    call("dataset images dogs --classes db/classes.txt")
    assert stored("dogs")[2] == [1] * 15


def test_mnist_and_cifar():
    images, labels = np.resize(PIXELS, (5, 3, 32, 32)), np.arange(5, dtype=np.uint8)
    for folder in "mnist", "cifar10", "cifar100":
        Path(folder).mkdir()
    Path("mnist/t10k-images-idx3-ubyte").write_bytes(
        np.array([0x803, 5, 32, 32], ">i4").tobytes() + images[:, 0].tobytes()
    )
    Path("mnist/t10k-labels-idx1-ubyte").write_bytes(np.array([0x801, 5], ">i4").tobytes() + labels.tobytes())
    for number, image in enumerate(images):
        Path(f"cifar10/data_batch_{number + 1}.bin").write_bytes(bytes([number]) + image.tobytes())
    np.column_stack([labels + 9, labels, images.reshape(5, -1)]).tofile("cifar100/test.bin")
    for folder, split, channels in ("mnist", "test", 1), ("cifar10", "train", 3), ("cifar100", "test", 3):
        call(f"dataset {folder} {folder}_db --split {split}")
        np.testing.assert_equal(stored(f"{folder}_db")[1:], [list(images[:, :channels]), list(labels)])


def test_a_bad_image_stops_the_build_or_is_skipped(logged):
    write(f"images/{NAMES[30]}", "no image")
    with pytest.raises(NetrunError, match="list.txt:31: 'images/wild dog/30.png': its image cannot be decoded"):
        call("dataset list.txt db --root images")
    assert sorted(path.name for path in Path().iterdir()) == ["images", "list.txt"]
    assert call("convert_imageset images/ list.txt db") == "Wrote 39 records to db, and skipped 1\n"
    assert "Skipping list.txt:31" in logged.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dataset list.txt images", "images exists already"),
        ("dataset db images", "cannot read db: (No such file|.*not (found|find))"),
        ("convert images -o a.npz", "images is a folder, but no Minerva snapshot"),
        ("dataset list.txt no/db --root images", r"cannot write no[/\\]db"),
        ("dataset list.txt db --skip-bad", "none of the images"),
        ("dataset list.txt db --resize-height 4", "both sides"),
        ("dataset list.txt db --split test", "a split is for"),
        ("dataset images db --encode-type pgn", "cannot be encoded as 'pgn'"),
        ("dataset images db --check-size --no-shuffle", "'images/wild dog/z.png' is 3 x 2 x 8, but .* 3 x 6 x 8"),
        ("dataset images db --classes list.txt", "cat: the class 'cat' is unknown"),
        ("dataset images/cat db", "has no class folders"),
    ],
)
def test_refusals_leave_nothing_behind(line, message):
    write_image("images/wild dog/z.png", PIXELS[0, :2])
    before = set(Path().rglob("*"))
    with pytest.raises(NetrunError, match=message):
        call(line)
    assert set(Path().rglob("*")) == before


def test_the_mean(logged):
    database("db", IMAGES, LABELS)
    assert call("mean db mean.npy") == "".join(f"mean_value: {value:g}\n" for value in IMAGES.mean((0, 2, 3)))
    call("compute_image_mean -backend=lmdb db mean.binaryproto")
    assert f"mean_value channel [2]: {IMAGES[:, 2].mean():g}" in logged.text
    for mean in np.load("mean.npy"), read_mean("mean.binaryproto"):
        np.testing.assert_allclose(mean, IMAGES.mean(0), rtol=1e-6)
    with pytest.raises(NetrunError, match="record '00000001' of odd is 1 x 6 x 8"):
        call(f"mean {database('odd', [IMAGES[0], IMAGES[0, :1]], [0, 0])}")


def test_no_output_replaces_the_data_or_the_weights():
    database("db", IMAGES, LABELS)
    with h5py.File("rows.h5", "w") as file:
        file["x"] = np.ones((2, 3))
    options = f'hdf5_data_param {{ source: "{write("rows.txt", "rows.h5")}" batch_size: 2 }}'
    build(layer("HDF5Data", "", "x", options) + dense("x", "y", 2)).save_hdf5("w.h5")
    for command in "mean db db/data.mdb", *(f"features net.prototxt w.h5 y {name}" for name in ("rows.h5", "w.h5")):
        before = (target := Path(command.split()[-1])).read_bytes()
        with pytest.raises(NetrunError, match=re.escape(f"{target} is also an input")):
            call(command)
        assert target.read_bytes() == before
    assert call("mean db db/mean.binaryproto") == call("mean db db/mean.binaryproto")


@pytest.fixture
def scores():
    net = build(
        data(database("db", IMAGES, LABELS), 16, "scale: 0.01") + dense("data", "fc", 5) + dense("fc", "out", 2)
    )
    net.save("weights")
    return np.concatenate([net.forward(["fc"])["fc"].copy() for _ in range(3)])


def test_features_of_one_pass(scores):
    assert (
        call("features net.prototxt weights fc,label fc.npy,label.npy")
        == "Wrote 40 rows of fc\nWrote 40 rows of label\n"
    )
    call("features net.prototxt weights fc,label all.h5")
    with h5py.File("all.h5") as file:
        for fc, labels in (file["fc"], file["label"]), (np.load("fc.npy"), np.load("label.npy")):
            np.testing.assert_allclose(fc, scores[:40], atol=1e-5)
            np.testing.assert_array_equal(labels, LABELS)


def test_features_as_the_original_stores_them(scores):
    call("extract_features weights net.prototxt fc features 3 lmdb CPU")
    keys, images, _ = stored("features")
    assert keys == [f"{number:010}" for number in range(48)]
    np.testing.assert_allclose(images, scores[..., None, None], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.prototxt weights fc,out x.npy", "a different output for each"),
        ("net.prototxt weights fc,outs x.npy,y.h5", "did you mean 'out'"),
        ("net.prototxt weights fc,out x.npy,db", "db exists already"),
        ("renamed weights fc x.npy", "no weights for 'other'"),
    ],
)
def test_features_are_whole_or_absent(scores, arguments, message):
    write("renamed", Path("net.prototxt").read_text().replace('name: "out"', 'name: "other"'))
    before = set(Path().iterdir())
    with pytest.raises(NetrunError, match=message):
        call(f"features {arguments}")
    assert set(Path().iterdir()) == before


def test_upgrade_says_what_it_did():
    assert call(f"upgrade {write('solver', 'solver_type: NESTEROV')}") == "Wrote solver; the original is solver.old\n"
    assert call("upgrade solver") == "solver is in today's form already\n"


def test_a_terminal_gets_a_progress_bar():
    assert "files" in on_terminal("dataset", "images", "db")


def test_help_is_light_and_hides_the_originals():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "netrun", "--help"], capture_output=True, text=True
    )
    assert "dataset" in done.stdout and "convert_imageset" not in done.stdout
    assert not {"numpy", "lmdb", "rich", "google.protobuf"} & set(done.stderr.split())
