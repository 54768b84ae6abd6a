"""The ready prototxts. Their figures come from tools/train-models."""

import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun.cli.commands.datasets import vocabulary
from netrun.cli.commands.models import models
from netrun.errors import NetrunError
from netrun.formats.datasets import mnist
from netrun.formats.definitions.prototxt import read_net, read_solver
from netrun.net.definition.deploy import deploy_net
from netrun.net.definition.graph import NetGraph
from netrun.net.definition.synthetic_data import with_synthetic_data
from netrun.net.definition.wiring import NetChoice
from netrun.solver import Solver, settings
from netrun.workflows import demo
from netrun.workflows.evaluate import evaluate
from netrun.workflows.models import FOLDER, copy_model, descriptions, training_net
from netrun.workflows.train import prepare
from tests.helpers import assert_close, database, weights, write

PARAMETERS = {
    "alexnet": 60_965_224,
    "alexnet_ungrouped": 62_378_344,
    "googlenet": 13_378_280,
    "lenet": 431_080,
    "lstm": 2_090_400,
    "lstm_peephole": 2_120_400,
    "mnist_cnn": 18_378,
    "mnist_mlp": 203_530,
    "rbm": 785_784,
    "rbm_mlp": 795_010,
    "resnet50": 25_557_032,
    "small_segmenter": 276_059,
    "small_ssd": 679_360,
    "vgg16": 138_357_544,
}


def test_the_index_has_every_model_with_its_size():
    assert list(descriptions()) == list(PARAMETERS)
    rows = (FOLDER / "README.md").read_text().splitlines()
    for name, count in PARAMETERS.items():
        assert any(row.startswith(f"| [{name}]({name}) |") and f"| {count:,} |" in row for row in rows), name


@pytest.mark.parametrize("name", PARAMETERS)
def test_size_and_solver(name):
    solver = read_solver(FOLDER / name / "solver.prototxt")
    settings.check(solver, settings.rule_of(solver))
    for net, phase, *_ in settings.nets(solver):
        owned = NetGraph.of(NetChoice(net, phase)).check().parameters.owned
        assert sum(parameter.value.size for parameter in owned if parameter.learned) == PARAMETERS[name]


@pytest.mark.parametrize("name", [name for name in PARAMETERS if name != "rbm"])
def test_the_deploy_net_is_what_the_training_net_predicts_with(name):
    def computed(definition):
        layers = NetGraph.of(NetChoice(definition)).check().layers
        return [
            (x.spec.name, x.wired.bottoms, x.wired.tops, x.tops, x.blobs, [node.op for node in x.nodes])
            for x in layers
            if x.spec.type != "Dropout"
        ]

    shipped = deploy_net(read_net(FOLDER / name / "deploy.prototxt"))
    shapes = shipped.inputs if name.startswith("lstm") else None
    assert not shipped.derived
    assert computed(shipped.definition) == computed(deploy_net(read_net(training_net(name)), shapes).definition)


@pytest.mark.parametrize("name", ["lenet", "lstm_peephole", "rbm", "small_ssd"])
def test_a_net_runs_without_its_data(name):
    net = netrun.Net(with_synthetic_data(NetChoice(read_net(training_net(name)), netrun.TRAIN)), netrun.TRAIN)
    [loss] = net.forward().values()
    assert 1 < loss < 1000


def trained(name, iterations):
    definition = read_solver(FOLDER / name / "solver.prototxt")
    p = definition.message
    p.max_iter, p.test_initialization, p.random_seed = iterations, False, 1
    solver = Solver(definition, keep=())
    solver.solve()
    return f"snapshots/{name}_iter_{iterations}.caffemodel"


def scores(name, path):
    return {score.name: score.value for score in evaluate(training_net(name), [path]).scores}


@pytest.fixture
def fashion():
    """The demo's sample of Fashion-MNIST."""
    for name, split in ("train", "train"), ("test", "t10k"):
        images, labels = mnist.read_split(Path(demo.__file__).with_name("demo_files"), split)
        database(f"mnist_{name}_lmdb", images[:2000, None], labels[:2000])


@pytest.mark.parametrize("name", ["mnist_mlp", "mnist_cnn", "lenet"])
def test_a_classifier_learns(fashion, name):
    assert scores(name, trained(name, 40))["accuracy"] > 0.6


def test_an_rbm_learns_and_starts_the_other_nets(fashion):
    early, late = trained("rbm", 20), trained("rbm", 60)
    assert scores("rbm", late)["error"] < 0.9 * scores("rbm", early)["error"]
    rbm = weights(netrun.Net(training_net("rbm"), late, netrun.TEST))
    mlp = weights(prepare(FOLDER / "rbm_mlp/solver.prototxt", weights=[late]).net)
    assert all(np.array_equal(mlp["rbm", slot], rbm["rbm", slot]) for slot in (0, 1))
    net, v = netrun.Net(FOLDER / "rbm/deploy.prototxt", late, netrun.TEST), np.linspace(0, 1, 784)
    hidden = 1 / (1 + np.exp(-rbm["rbm", 0] @ v - rbm["rbm", 1]))
    assert_close(net.forward(data=v.reshape(1, 1, 28, 28)), {"hidden": hidden[None]})


@pytest.mark.parametrize("name", ["lstm", "lstm_peephole"])
def test_a_language_model_remembers_what_no_bigram_can(name):
    for file in "train.txt", "test.txt":
        write(file, "she lost her keys\nhe lost his keys\n" * 20)
    for file in copy_model(name, "model"):
        file.write_text(file.read_text().replace("10000", "10").replace("steps: 64", "steps: 10"))
    solver = Solver("model/solver.prototxt", keep=())
    solver.step(60)
    solver.net.save("weights")
    words = CliRunner().invoke(vocabulary, [f"model/{name}_train_val.prototxt"]).output.split()
    net = netrun.Net("model/deploy.prototxt", "weights", netrun.TEST)
    for subject, expected in ("she", "her"), ("he", "his"):
        for place, word in enumerate(["<eos>", subject, "lost"]):
            prob = net.forward(word=np.full((1, 1), words.index(word)), cont=np.full((1, 1), min(place, 1)))["prob"]
        assert prob[0, 0, words.index(expected)] > 0.9


def test_listing_and_copying():
    assert "\nlenet  " in CliRunner().invoke(models).output
    shown = CliRunner().invoke(models, ["lenet", "my nets/first"]).output
    assert "Data: netrun dataset" in shown and re.search("netrun train ['\"]my nets.first.solver.prototxt", shown)
    copied = {file.name: file.read_bytes() for file in Path("my nets/first").iterdir()}
    assert len(copied) == 3 and copied == {file.name: file.read_bytes() for file in (FOLDER / "lenet").iterdir()}
    with pytest.raises(NetrunError, match="exists already"):
        copy_model("alexnet", "my nets/first")
    with pytest.raises(NetrunError, match="unknown model 'lennet'.*lenet"):
        copy_model("lennet", "other")
