import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import netrun
from netrun import NetrunError
from netrun.cli import netrun as group
from netrun.formats.definitions.prototxt import read_net
from netrun.formats.weights.caffemodel import read_weights
from netrun.net.definition.model_card import read_card
from netrun.solver import Solver
from netrun.workflows.finetune.heads import read_model, with_new_head
from tests.helpers import build, conv, dense, in_place, layer, norm, pool, source, write
from tests.pictures import write_image

COLOURS = {"blue": (220, 30, 30), "green": (30, 220, 30), "red": (30, 30, 220)}
FLAGS = {"mean": [128], "scale": 1 / 64}
BODY = source("data", 1, 3, 16, 16) + conv("data", "conv", 8, "kernel_size: 3 pad: 1") + in_place("ReLU", "conv")
BODY += pool("conv", "pool")
GLOBAL = "pool: AVE global_pooling: true"
CLASSIFIER = BODY + pool("pool", "features", GLOBAL) + dense("features", "fc", 7) + layer("Softmax", "fc", "prob")
UPSAMPLING = "param { lr_mult: 0 } convolution_param { num_output: 7 kernel_size: 4 stride: 2 bias_term: false %s }"
BILINEAR = UPSAMPLING % 'group: 7 weight_filler { type: "bilinear" }'
FCN = BODY + conv("pool", "score", 7, "kernel_size: 1") + layer("Deconvolution", "score", "up", BILINEAR)
FCN += layer("Crop", "up data", "scores", "crop_param { offset: 1 }")


def flat(name, outputs):
    text = conv("pool", name, outputs, "kernel_size: 3 pad: 1")
    text += layer("Permute", name, f"{name}_last", "permute_param { order: [0, 2, 3, 1] }")
    return text + layer("Flatten", f"{name}_last", f"{name}_flat")


PRIORS = "prior_box_param { min_size: 8 max_size: 10 variance: [0.1, 0.1, 0.2, 0.2] }"
DETECTING = "num_classes: 7 code_type: CENTER_SIZE confidence_threshold: 0.05 keep_top_k: 20 nms_param { top_k: 50 }"
SSD = BODY + flat("loc", 8) + flat("conf", 14) + layer("PriorBox", "pool data", "priors", PRIORS)
SSD += layer("Reshape", "conf_flat", "rows", "reshape_param { shape { dim: [0, -1, 7] } }")
SSD += layer("Softmax", "rows", "prob", "softmax_param { axis: 2 }") + layer("Flatten", "prob", "prob_flat")
SSD += layer("DetectionOutput", "loc_flat prob_flat priors", "boxes", f"detection_output_param {{ {DETECTING} }}")


def model(text=CLASSIFIER):
    build(text, netrun.TEST).save("net.caffemodel")
    return Path("net.prototxt"), Path("net.caffemodel")


def photos(count=10):
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(count):
            noise = random.integers(-30, 30, (20 + number, 24, 3))
            write_image(f"photos/{name}/{number}.png", np.uint8(noise + colour))
    return "photos"


def squares(kind):
    """Images with a red or a green square, and their masks or boxes."""
    random = np.random.default_rng(0)
    for folder in "images", kind:
        Path("squares", folder).mkdir(parents=True)
    for number in range(30):
        image, mask = np.uint8(random.integers(100, 140, (16, 16, 3))), np.zeros((16, 16), np.uint8)
        (top, left), label = random.integers(0, 9, 2), 1 + number % 2
        image[top : top + 8, left : left + 8] = list(COLOURS.values())[label]
        mask[top : top + 8, left : left + 8] = label
        write_image(f"squares/images/{number}.png", image)
        if kind == "masks":
            write_image(f"squares/masks/{number}.png", mask)
        else:
            write(f"squares/labels/{number}.txt", f"{label - 1} {(left + 4) / 16} {(top + 4) / 16} 0.5 0.5\n")
    return "squares"


def command(line):
    result = CliRunner().invoke(group, shlex.split(line), catch_exceptions=False)
    assert not result.exit_code, result.output
    return result.stdout


def test_the_command_ends_with_commands_that_work():
    model(), photos()
    said = command("finetune net.prototxt net.caffemodel photos -o 'my run' --mean 128 --scale 1/64 --rgb --lr 0.001")
    assert "Top-1 accuracy: 100.00%" in said
    predict = next(line for line in said.splitlines() if "netrun predict" in line).split("netrun ")[1]
    [found] = json.loads(command(predict.replace("IMAGE", "photos/red/0.png --json")))
    assert found["classes"][0]["label"] == "red"
    assert read_card("my run/best.caffemodel").transform.rgb
    assert Path("my run/classes.txt").read_text().split() == list(COLOURS)


def test_train_repeats_the_run_from_the_files_alone(monkeypatch):
    result = netrun.finetune(*model(), photos(), output="run", epochs=3, **FLAGS)
    best = result.weights.read_bytes()
    shutil.copytree("run", "elsewhere/moved", ignore=shutil.ignore_patterns("solver_*", "best.*"))
    monkeypatch.chdir("elsewhere")
    command("train moved/solver.prototxt")
    assert best in [path.read_bytes() for path in Path("moved").glob("*.caffemodel")]


def test_running_again_resumes_unless_anything_differs(monkeypatch, caplog):
    files, line = (*model(), photos()), "finetune net.prototxt net.caffemodel photos -o run --scale 1/64 --mean 128"
    wanted = netrun.finetune(*files, output="unbroken", epochs=4, **FLAGS).weights.read_bytes()
    with monkeypatch.context() as patch:
        iterate = Solver._iterate
        patch.setattr(Solver, "_iterate", lambda self: (iterate(self), setattr(self, "stop_requested", self.iter == 5)))
        assert "was stopped" in command(line + " --epochs 4")
    assert not Path("run/best.caffemodel").exists()
    command(line + " --epochs 4")
    assert "solver_iter_5.solverstate" in caplog.text.partition("Resuming from")[2]
    assert Path("run/best.caffemodel").read_bytes() == wanted
    assert not list(Path("run").glob("*previous*"))
    for change in " --epochs 5", " --epochs 4":
        caplog.clear()
        command(line + change)
        assert "Resuming" not in caplog.text
        write_image("photos/red/0.png", np.zeros((20, 24, 3), np.uint8))
    assert wanted in [path.read_bytes() for path in Path("run").glob("best.*")]


def test_a_folder_as_people_keep_it(caplog):
    photos()
    Path("photos/green").rename("photos/vert foncé")
    Path("photos/red/0.png").rename("photos/red/é.PNG")
    for name, mode in {"grey.JPG": "L", "clear.png": "RGBA", "print.jpeg": "CMYK"}.items():
        Image.open("photos/blue/0.png").convert(mode).save(f"photos/blue/{name}")
    for name in "red/Thumbs.db", "red/._1.png", "notes.txt", "red/broken.jpg":
        write(f"photos/{name}", "no image")
    Path("photos/lone").mkdir()
    shutil.copy("photos/red/1.png", "photos/lone")
    result = netrun.finetune(*model(), "photos", output="run", epochs=1, **FLAGS)
    assert read_card(result.weights).classes == ("blue", "lone", "red", "vert foncé")
    assert "broken.jpg" in caplog.text
    counts = [record.args[1:] for record in caplog.records if "to learn from" in record.msg]
    assert sum(counts[0]) == 34


@pytest.mark.parametrize(("freeze", "kept"), [("pool", True), ("none", False)])
def test_freezing(freeze, kept):
    result = netrun.finetune(*model(), photos(), output="run", epochs=1, freeze=freeze, **FLAGS)
    before, after = (read_weights(path)["conv"][0].values for path in ("net.caffemodel", result.weights))
    assert np.array_equal(before, after) == kept


def test_an_onnx_model():
    pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model()
    command("convert net.prototxt net.caffemodel -o net.onnx --fixed-shape")
    assert netrun.finetune("net.onnx", photos(), output="run", lr=1e-3, **FLAGS).quality.value == 1


def test_a_training_net_and_then_its_result_need_no_flags():
    first = netrun.finetune(*model(), photos(), output="run", epochs=1, rgb=True, **FLAGS)
    for number, net in enumerate(["run/train_val.prototxt", first.net]):
        again = netrun.finetune(net, first.weights, "photos", output=f"again{number}", epochs=1)
        assert read_card(again.weights) == read_card(first.weights)


@pytest.mark.parametrize("net", ["segmenter", "ssd", "ssdlite"])
def test_a_segmenter_and_an_ssd_learn(net):
    text = {"segmenter": FCN, "ssd": SSD, "ssdlite": SSD.replace('"Softmax"', '"Sigmoid"')}[net]
    kind, name = ("masks", "Mean IoU") if net == "segmenter" else ("labels", "mAP")
    result = netrun.finetune(*model(text), squares(kind), output="run", epochs=60, lr=1e-3, **FLAGS)
    assert (result.quality.name, result.quality.value > 0.6) == (name, True)
    assert name in command(shlex.join(["test", str(result.net), str(result.weights), "squares"]))


HEADS = {
    "norm": (BODY + norm("pool") + dense("pool", "fc", 7), ["fc"]),
    "squeezenet": (BODY + conv("pool", "c", 7) + in_place("ReLU", "c") + pool("c", "p", GLOBAL), ["c"]),
    "as wide as the classes": (BODY + dense("pool", "hidden", 7) + dense("hidden", "fc", 7), ["fc"]),
    "log": (CLASSIFIER + layer("Log", "prob", "log"), ["fc"]),
    "binary": (BODY + conv("conv", "c", 1, "kernel_size: 1") + layer("Sigmoid", "c", "mask"), ["c"]),
    "argmax": (FCN + layer("ArgMax", "scores", "mask", "argmax_param { axis: 1 }"), ["score"]),
    "ungrouped": (FCN.replace(BILINEAR, UPSAMPLING % "weight_filler { value: 0.25 }"), ["score"]),
    "skips": (
        FCN + conv("conv", "skip", 7, "kernel_size: 1") + layer("Eltwise", "scores skip", "sum"),
        ["score", "skip"],
    ),
    "coarse": (BODY + conv("pool", "c", 7), ["c"]),
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("classes", [3, 7])
def test_a_new_head_starts_with_no_favourite(name, classes):
    text, heads = HEADS[name]
    adapted = with_new_head(read_model(*model(text)), classes)
    assert sorted(adapted.heads) == heads
    net = netrun.Net(netrun.proto.caffe_pb2.NetParameter(layer=adapted.layers), netrun.TEST)
    for key, arrays in adapted.weights.items():
        for blob, array in zip(net.params[key], arrays, strict=True):
            blob.data[...] = array
    net.forward(data=np.ones((1, 3, 16, 16)) / 100)
    scores = net.blobs[adapted.predictions[0]].data
    assert scores.shape[1] == classes
    assert scores.shape[2:] in ([(16, 16)] if adapted.kind == "masks" else [(), (1, 1)])
    assert scores.min() > 0
    assert name == "norm" or np.ptp(scores, axis=1).max() < 0.01


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLASSIFIER, {"mean": None, "scale": None}, "does not say how its images are prepared"),
        (CLASSIFIER, {"freeze": "conv1"}, "no layer 'conv1' to freeze"),
        (CLASSIFIER, {"output": "."}, "also an input"),
        (CLASSIFIER, {"output": "photos/run"}, "outside the images' folder"),
        (CLASSIFIER, {"epochs": -1}, "epochs must be more than 0"),
        (SSD, {}, "photos has no boxes"),
        (BODY + dense("pool", "a", 2) + dense("pool", "b", 4), {}, "one output, but this has 'a', 'b'"),
        (BODY + layer("Flatten", "pool", "flat"), {}, "are not scores of 512 classes"),
    ],
)
def test_what_cannot_be_done_is_said(text, options, message):
    net, weights = model(text)
    with pytest.raises(NetrunError, match=message):
        netrun.finetune(net.rename("deploy.prototxt"), weights, photos(), **{"output": "run"} | FLAGS | options)
    assert read_net("deploy.prototxt").message.layer[0].name == "data"
