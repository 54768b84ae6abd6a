import random
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from google.protobuf import text_format

from netrun import NetrunError
from netrun.cli.group import netrun as command
from netrun.cli.output.summary_table import summary_lines
from netrun.formats import schema
from netrun.formats.definitions.prototxt import read_net
from netrun.net.definition.deploy import deploy_net
from netrun.net.definition.synthetic_data import with_synthetic_data
from netrun.net.definition.wiring import NetChoice
from netrun.workflows.drawing import draw
from netrun.workflows.summary import summarise
from tests.helpers import build, conv, data, dense, in_place, layer, norm, project, source, write

SMALL = source("x", 2, 4, 8, 8) + conv("x", "c", 6, "kernel_size: 3 group: 2") + norm("c") + dense("c", "y", 5)
LOSS = layer("SoftmaxWithLoss", "scores label", "loss")
AWKWARD = ["node", 'say "hi"', "<b>bold</b>", "{x|y}", "end\\", "\\N", "&lt;", '" URL="x', "größe", "-->", "]]>"]


def shown(*arguments):
    return re.sub(" +", " ", CliRunner().invoke(command, ["summary", *arguments]).stdout)


def test_the_table():
    assert shown(write("net.prototxt", SMALL)).splitlines() == [
        "net.prototxt, phase TEST, 5 layers",
        "",
        "layer type output parameters FLOPs memory",
        "x Input 2 x 4 x 8 x 8 2 KiB",
        "c Convolution 2 x 6 x 6 x 6 114 15.6 k 1.69 KiB",  # 2 * 432 outputs * 18 weights
        "c_BatchNorm BatchNorm 2 x 6 x 6 x 6 13",
        "c_Scale Scale 2 x 6 x 6 x 6 12",
        "y InnerProduct 2 x 5 1,085 4.32 k 40 B",
        "",
        "Parameters: 1,211, and 13 statistics",
        "FLOPs: 19.9 k in a forward pass of the batch",
        "Memory: 4.78 KiB of weights, 3.73 KiB of outputs",
    ]


def test_what_is_unknown_can_be_supplied():
    net = write("net.prototxt", data("gone", 4) + dense("data", "scores", 3) + LOSS)
    assert "scores InnerProduct ? ? ? ?" in shown(net) and "--input-shape data=" in shown(net)
    assert "scores InnerProduct 2 x 3 21 72 24 B" in shown(net, "--input-shape", "data=2,1,2,3")
    assert CliRunner().invoke(command, ["summary", net, "--input-shape", "2,0"]).exit_code == 2


def test_shared_weights_count_once():
    shared = 'param { name: "w" } param { name: "b" }'
    text = source("x", 1, 3) + dense("x", "a", 3, extra=shared) + dense("a", "b", 3, extra=shared)
    assert summarise(write("net.prototxt", text)).learned == 12


def test_statistics_of_weights():
    net = build(SMALL)
    values = net.params["y"][0].data.copy()
    net.params["c"][0].data[...], net.params["c"][1].data[:2] = 0, [np.nan, np.inf]
    net.save("w.caffemodel")
    found = summarise(write("net.prototxt", SMALL + dense("y", "new", 1)), "w.caffemodel")
    blob = found.weights[-2]
    assert blob[3:7] == pytest.approx((values.min(), values.max(), values.mean(), values.std()), rel=1e-4)
    assert blob.histogram == np.histogram(values.astype(float), 24)[0].tolist()
    assert found.mistakes == [
        "net.prototxt:6: layer 'new': it is not in w.caffemodel",
        "blob 0 of layer 'c' is all zeros",
        "blob 1 of layer 'c' has 2 NaNs or infinities",
    ]
    assert "█" in shown("w.caffemodel")
    assert "but those in w.caffemodel are (5 x 216, 5)" in shown(
        "net.prototxt", "w.caffemodel", "--input-shape=1,4,9,9"
    )


def test_likely_mistakes():
    assert not summarise(project("test_iter: 3 test_interval: 9", test_records=12)).mistakes
    assert summarise(project("test_iter: 2 test_interval: 9")).mistakes == [
        "Test net #0 covers 8 records (test_iter x batch_size), but has 12"
    ]
    text = data("gone", 4, 'crop_size: 2 scale: 0.5 mean_file: "m"', "TRAIN") + data(
        "gone", 4, "crop_size: 2 mirror: true", "TEST"
    )
    text += layer("InnerProduct", "data", "ip", "inner_product_param { num_output: 50000000 }")
    mistakes = summarise(write("net.prototxt", text + layer("Softmax", "ip", "scores") + LOSS)).mistakes
    expected = "weight_filler", "applies that again", "mirrors", "its scale", "mean_file", "at most 2 GiB"
    assert all(words in mistake for words, mistake in zip(expected, mistakes, strict=True))
    assert "has no loss" in summarise(write("net.prototxt", data("gone", 4))).mistakes[0]


def test_a_net_that_cannot_be_built_is_still_listed():
    done = CliRunner().invoke(command, ["summary", write("net.prototxt", SMALL + layer("Relu", "y", "z"))])
    assert "1,085" in done.stdout and "did you mean 'ReLU'" in done.stdout and isinstance(done.exception, NetrunError)


def test_looking_runs_no_code_of_the_model_and_loads_no_compiler():
    write("trap.py", "open('sprung', 'w')")
    write("net.prototxt", SMALL + layer("Python", "y", "z", 'python_param { module: "trap" layer: "Trap" }'))
    script = """if True:
        import sys
        from netrun.cli.group import netrun
        for arguments in "summary net.prototxt", "draw net.prototxt -o net.dot":
            netrun(arguments.split(), standalone_mode=False)
        print("loaded:", {"trap", "numba", "cupy", "cv2"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("loaded: set()\n") and not Path("sprung").exists(), done.stderr


def test_a_mutated_net_gives_a_result_or_a_clear_error():
    project()
    text = Path("net.prototxt").read_text() + source("x", 2, 3) + layer("Filter", "x x", "kept")
    parts = re.findall(r'\w+: (?:"[^"]*"|[\w.]+)|\[.*?\]|\S+', text)
    kinds = ["Data", "ImageData", "WindowData", "HDF5Data", "MemoryData", "DummyData", "TextData", "Input", "Python"]
    kinds += ["Silence", "Accuracy", "HingeLoss", "Parameter", "Split", "Nope"]
    draws, results = random.Random(0), 0
    for _ in range(60):
        mutated = list(parts)
        for at in draws.sample([at for at, part in enumerate(parts) if ": " in part], 2):
            field = parts[at].partition(":")[0]
            others = (
                [f'type: "{kind}"' for kind in kinds] if field == "type" else [p for p in parts if p.startswith(field)]
            )
            mutated[at] = draws.choice(
                ["", re.sub(r"\b\d+$", "0", parts[at]), draws.choice(others), draws.choice(others)]
            )
        path = write("mutated.prototxt", " ".join(mutated))
        shapes = draws.choice([{}, {}, {0: (5,)}, {0: (1, 3, 6, 6)}])
        for look in (
            lambda path, shapes: list(summary_lines(summarise(path, input_shapes=shapes))),
            lambda path, shapes: draw(path, "net.dot", input_shapes=shapes),
            lambda path, shapes: deploy_net(read_net(path), shapes),
            lambda path, shapes: with_synthetic_data(NetChoice(read_net(path), schema.TRAIN), shapes),
        ):
            with suppress(NetrunError):
                look(path, shapes)
                results += 1
    assert 80 < results < 240


def arrows(text):
    draw(write("net.prototxt", text), "net.dot")
    return re.findall(
        r"(\w+ -> \w+)(?: \[label=<&nbsp;(.*)&nbsp;>)?",
        Path("net.dot").read_text("utf-8").replace("\N{MULTIPLICATION SIGN}", "x"),
    )


def test_in_place_layers_join_their_box_unless_the_blob_has_been_read():
    assert arrows(SMALL + in_place("ReLU", "c")) == [
        ("layer0 -> layer1", "2x4x8x8"),
        ("layer1 -> layer4", "2x6x6x6"),
        ("layer1 -> layer5", ""),
        ("layer5 -> output0", ""),
        ("layer4 -> output1", ""),
    ]


def test_a_broken_net_is_drawn_with_a_warning(logged):
    drawn = arrows(layer("Eltwise", "b gone", "a") + layer("ReLU", "a", "b"))
    assert [arrow for arrow, _ in drawn][:3] == ["layer1 -> layer0", "missing1 -> layer0", "layer0 -> layer1"]
    assert "need each other" in logged.text


def test_a_drawing_never_replaces_its_net():
    with pytest.raises(NetrunError, match="also an input"):
        draw(write("net.dot", SMALL), "net.dot")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_a_drawing():
    layers = [{"name": name, "type": "Input", "top": [name]} for name in [*AWKWARD, "", "a\nb\x01"]]
    Path("net.prototxt").write_text(text_format.MessageToString(schema.NetParameter(name="<i>", layer=layers)))
    draw("net.prototxt", "net.svg")
    texts = {element.text for element in ElementTree.parse("net.svg").iterfind(".//{*}text")}
    assert texts >= {*AWKWARD, "<i>", r"a\nb\x01"}


def test_help_starts_with_the_main_commands_and_lists_each_once():
    text = CliRunner().invoke(command, ["--help"]).stdout
    names = re.findall(r"^  ([a-z]\S+)  ", text, re.MULTILINE)
    assert names[:2] == ["train", "test"]
    assert sorted(names) == sorted(name for name, each in command.commands.items() if not each.hidden)


def test_a_deploy_net_that_keeps_a_training_loss_without_its_labels_is_shown_in_its_test_phase():
    loss = layer("SigmoidCrossEntropyLoss", "x label", "loss", "include { phase: TRAIN }")
    path = write("deploy.prototxt", source("x", 1, 3) + loss + layer("Sigmoid", "x", "y", "include { phase: TEST }"))
    for phase in None, schema.TEST:
        found = summarise(path, phase=phase)
        assert (found.phase, found.errors) == ("TEST", [])
    with pytest.raises(NetrunError, match="makes the bottom 'label'"):
        summarise(path, phase=schema.TRAIN)
