"""`netrun test` and `netrun features` on folders of images, and the scores of detectors and segmenters."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import netrun
from netrun import NetrunError
from netrun.cli import netrun as command
from netrun.workflows.evaluate.examples import evaluate_folder
from tests.drawn_models import colour_segmenter, fixed_detector, painted
from tests.helpers import build, layer, source, write

POOLED = layer("Pooling", "scores", "mean", "pooling_param { pool: AVE global_pooling: true }")
CLASSIFIER = POOLED + layer("Softmax", "mean", "prob")


def run(*arguments):
    return CliRunner().invoke(command, list(arguments), catch_exceptions=False).stdout


def scored(*arguments):
    return [line.split() for line in run("test", "net.prototxt", "weights", *arguments).splitlines()]


def stored(kind, tops="data label", more=""):
    run("dataset", "in", "db")
    return layer(kind, "", tops, f'data_param {{ source: "db" batch_size: 2 }} {more}', name="data")


@pytest.fixture
def classes():
    """One of the three red images is blue."""
    for name, colour in {"red/0": 0, "red/1": 0, "red/2": 2, "green/0": 1, "blue/0": 2}.items():
        painted(f"in/{name}.png", np.full((4, 4), colour))
    write("names", "red\ngreen\nblue")
    colour_segmenter(source("data", 1, 3, 4, 4), CLASSIFIER)


def test_class_folders_are_matched_by_name_or_else_by_order(classes):
    assert scored("in") == [["Top-1", "accuracy:", "40.00%"]]  # as blue, green, red
    top, _, red, *_ = scored("in", "--labels", "names", "--confusion")
    assert (top[-1], red) == ("80.00%", ["0", "red", "2", "0", "1", "66.7%"])
    quality = evaluate_folder("net.prototxt", ["weights"], "in", labels="names").quality
    assert (str(quality), quality.worst(1)) == ("Top-1 accuracy: 80.00%", [(0, "red", 2 / 3, 3)])


def test_the_names_in_the_weights_serve_a_folder_with_fewer_classes(classes):
    write("list.txt", "in/red/0.png 0")
    options = 'image_data_param { source: "list.txt" batch_size: 1 } class_file: "names"'
    colour_segmenter(layer("ImageData", "", "data", options), CLASSIFIER)
    write("net.prototxt", source("data", 1, 3, 4, 4) + Path("net.prototxt").read_text().partition("\n")[2])
    Path("in/green").rename("green")
    write("in/blue/broken.png", "no picture")
    result = evaluate_folder("net.prototxt", ["weights"], "in")
    assert (result.scored, result.quality.value) == ("4 images of 5", 0.75)
    assert run("predict", "net.prototxt", "weights", "green", "--top", "1").split()[-1] == "green"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("in --multiview", "not for a folder"), ("--mean 3", "are for image files"), ("", "or name a folder")],
)
def test_flags_that_do_not_fit_are_refused(classes, arguments, words):
    with pytest.raises(NetrunError, match=words):
        scored(*arguments.split())


def test_features_of_files_are_listed_with_them(classes):
    write("in/blue/broken.png", "no picture")
    assert run("features", "net.prototxt", "weights", "mean", "m.npy", "in", "--scale", "2") == "Wrote 5 rows of mean\n"
    listed = [Path(line).parent.name for line in Path("m.npy.txt").read_text().splitlines()]
    assert listed == ["blue", "green", "red", "red", "red"]
    np.testing.assert_allclose(np.load("m.npy")[..., 0, 0], 8 * np.eye(3)[[2, 1, 0, 0, 2]], 1e-6)


def test_mean_iou_on_a_folder_and_on_a_nets_own_data():
    random = np.random.default_rng(0)
    shown, labels = random.integers(0, 3, (3, 5, 7)), random.choice([0, 1, 255], (3, 5, 7))
    Path("in/masks").mkdir(parents=True)
    for number in range(3):
        painted(f"in/images/{number}.png", shown[number])
        Image.fromarray(np.uint8(labels[number])).save(f"in/masks/{number}.png")
    true, said = (x[labels != 255] == np.arange(3)[:, None] for x in (labels, shown))
    ious = (true & said).sum(1) / (true | said).sum(1)
    loss = layer("SoftmaxWithLoss", "scores label", "loss", "loss_param { ignore_label: 255 }")
    colour_segmenter(stored("Data"), loss)
    for folder in [], ["in"]:
        _, mean, _, *rows = scored(*folder, "--labels", write("names", "a\nb\nc"))
        assert mean == ["Mean", "IoU:", f"{ious.mean():.2%}"]
        assert rows == [[name, f"{iou:.2%}", str(n)] for name, iou, n in zip("abc", ious, true.sum(1), strict=True)]


def annotate(name, *objects):
    """Each object is a class, whether it is where `fixed_detector` says, and whether it is difficult."""
    painted(f"in/JPEGImages/{name}.png", np.zeros((40, 80), int))
    text = ""
    for kind, central, difficult in objects:
        corners = zip(("xmin", "ymin", "xmax", "ymax"), (20, 10, 60, 30) if central else (1, 1, 9, 9), strict=True)
        box = "".join(f"<{side}>{at}</{side}>" for side, at in corners)
        text += f"<object><name>{kind}</name><difficult>{difficult}</difficult><bndbox>{box}</bndbox></object>"
    Path("in/Annotations").mkdir(exist_ok=True)
    write(f"in/Annotations/{name}.xml", f"<annotation><filename>{name}.png</filename>{text}</annotation>")


@pytest.fixture
def boxes():
    for name in "abc":
        annotate(name, ("cat", True, 0), ("dog", name != "c", int(name == "c")), ("dog", False, 0))


WANTED = [["mAP:", "70.00%"], ["class", "AP", "boxes"], ["cat", "100.00%", "3"], ["dog", "40.00%", "5"]]


def test_map_on_a_folder(boxes):
    fixed_detector([0, 0.9, 0.1], "confidence_threshold: 0.25")
    assert scored("in") == WANTED
    assert scored("in", "--ap-version", "11point")[0] == ["mAP:", f"{(1 + 5 / 11) / 2:.2%}"]
    fixed_detector([0.9, 0.1], "background_label_id: -1")
    assert scored("in", "--labels", write("names", "dog\ncat"))[2:] == WANTED[:1:-1]


def test_map_on_a_nets_own_data(boxes):
    reader = stored("AnnotatedData", more="transform_param { resize_param { height: 8 width: 8 } }")
    options = "detection_evaluate_param { num_classes: 3 evaluate_difficult_gt: false }"
    fixed_detector([0, 0.9, 0.1], reader=reader, judge=layer("DetectionEvaluate", "found label", "verdicts", options))
    own = scored()
    assert own[2] == WANTED[2] and own[3][::2] == WANTED[3][::2] and scored("in") == WANTED
    assert scored("--labels", write("names", "cat\ndog")) == own


@pytest.mark.parametrize(
    "transform",
    [
        "resize_param { height: 8 width: 8 interp_mode: AREA }",
        "resize_param { height: 8 width: 8 resize_mode: FIT_LARGE_SIZE_AND_PAD pad_value: [1, 2, 3] }",
        "resize_param { height: 9 width: 9 resize_mode: FIT_SMALL_SIZE interp_mode: CUBIC } crop_size: 8",
        "resize_param { height: 12 width: 11 } crop_h: 8 crop_w: 6",
    ],
)
def test_the_weights_carry_a_resize_param(transform):
    Path("in/a").mkdir(parents=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (23, 37, 3), np.uint8)).save("in/a/0.png")
    colour_segmenter(stored("Data", "data", f"transform_param {{ {transform} }}"), CLASSIFIER)
    text = Path("net.prototxt").read_text()
    want = build(text, netrun.TEST).forward(["data"])["data"][:1]
    write("net.prototxt", source("data", *want.shape) + text.partition("\n")[2])
    run("features", "net.prototxt", "weights", "data", "data.npy", "in")
    np.testing.assert_array_equal(np.load("data.npy"), want)


def test_a_database_must_number_the_classes_as_the_weights_do(boxes):
    reader = stored("AnnotatedData", more="transform_param { resize_param { height: 8 width: 8 } }")
    judge = layer("DetectionEvaluate", "found label", "verdicts", "detection_evaluate_param { num_classes: 3 }")
    fixed_detector([0, 0.9, 0.1], reader=reader, judge=judge)
    write("db/classes.txt", "background\ndog")
    with pytest.raises(netrun.NetrunError, match="trained with 'dog' as label 2, but it is label 1 in db"):
        scored()
