import csv
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun.cli import netrun as command
from netrun.errors import NetrunError
from netrun.formats import schema
from netrun.formats.weights import blobs
from netrun.workflows.evaluate import evaluate
from tests.helpers import build, data, database, dense, layer, write

RANDOM = np.random.default_rng(0)
IMAGES, LABELS, MEAN = RANDOM.integers(0, 256, (23, 2, 7, 9)), RANDOM.integers(0, 8, 23), RANDOM.random((2, 7, 9)) * 99
JUDGES = {
    "accuracy": layer("Accuracy", "scores label", "top1"),
    "loss": layer("SoftmaxWithLoss", "scores label", "loss"),
    "probabilities": layer("Softmax", "scores", "p") + layer("MultinomialLogisticLoss", "p label", "loss"),
}


def classifier(judge=JUDGES["accuracy"], crop=4, classes=8):
    """Returns the function from a view to the probabilities."""
    database("lmdb", IMAGES, LABELS)
    blobs.store(mean := schema.StoredBlob(), MEAN[None])
    Path("mean").write_bytes(mean.SerializeToString())
    transform = f'scale: 0.02 mean_file: "mean" crop_size: {crop}'
    net = build(data("lmdb", 5, transform) + dense("data", "scores", classes) + judge, netrun.TEST)
    net.save("weights")
    weights, bias = (blob.data for blob in net.params["scores"])

    def probabilities(images):
        powers = np.exp(images.reshape(len(images), -1) * 0.02 @ weights.T + bias)
        return powers / powers.sum(1, keepdims=True)

    return probabilities


def assert_counts(tally, probabilities, counted=slice(None)):
    order, labels = np.argsort(-probabilities)[counted], LABELS[counted]
    assert tally.accuracies == {k: (order[:, :k] == labels[:, None]).any(1).mean() for k in (1, 5)}
    np.testing.assert_array_equal(tally.matrix(), np.histogram2d(labels, order[:, 0], range(9))[0])


def call(*arguments):
    return CliRunner().invoke(command, ["test", "net.prototxt", "weights", *arguments], catch_exceptions=False).stdout


@pytest.mark.parametrize("judge", JUDGES)
def test_top_1_and_top_5(judge):
    probabilities = classifier(JUDGES[judge])
    assert_counts(evaluate("net.prototxt", ["weights"]).tally, probabilities((IMAGES - MEAN)[..., 1:5, 2:6]))


def test_an_ignored_label_does_not_count():
    probabilities = classifier(layer("Accuracy", "scores label", "top1", "accuracy_param { ignore_label: 3 }"))
    tally = evaluate("net.prototxt", ["weights"]).tally
    assert_counts(tally, probabilities((IMAGES - MEAN)[..., 1:5, 2:6]), LABELS != 3)


@pytest.mark.parametrize("judge", JUDGES)
def test_ten_views_vote_with_their_probabilities(judge):
    probabilities = classifier(JUDGES[judge])
    crops = [(IMAGES - MEAN)[..., i : i + 4, j : j + 4] for i, j in [(1, 2), (0, 0), (0, 5), (3, 0), (3, 5)]]
    result, plain = evaluate("net.prototxt", ["weights"], multiview=True), evaluate("net.prototxt", ["weights"])
    assert_counts(result.tally, sum(probabilities(x) + probabilities(x[..., ::-1]) for x in crops))
    assert (result.views, result.scored, result.scores) == (10, "23 records of 23", plain.scores)


def test_without_a_crop_there_are_two_views():
    probabilities, images = classifier(crop=0), IMAGES - MEAN
    tally = evaluate("net.prototxt", ["weights"], iterations=2, multiview=True).tally
    assert_counts(tally, probabilities(images) + probabilities(images[..., ::-1]), slice(10))


def test_ties_and_pixels_are_counted_as_the_accuracy_layer_counts_them():
    database("lmdb", RANDOM.integers(0, 3, (9, 4, 3, 3)), [0] * 9)
    text = data("lmdb", 4) + layer("Slice", "data", "scores truth", "slice_param { slice_point: 3 }")
    build(text + layer("Silence", "label", "", name="s") + layer("Accuracy", "scores truth", "top1")).save("weights")
    result = evaluate("net.prototxt", ["weights"])
    assert result.tally.accuracies == {1: pytest.approx(result.scores[0].value)}
    assert np.trace(result.tally.matrix()) / 81 == result.tally.accuracies[1]


def test_the_confusion_matrix_as_text_csv_and_picture():
    classifier()
    tally, names = evaluate("net.prototxt", ["weights"]).tally, ["=1+1", "a;@b", "$x^$", *"defgh"]
    write("names", "\n".join(names))
    shown = call("--confusion", "--labels", "names", "--confusion-file", "m.csv").splitlines()
    assert shown[:2] == [f"Top-{k} accuracy: {tally.accuracies[k]:.2%}" for k in (1, 5)]
    assert [list(map(int, line.split()[2:-1])) for line in shown[3:]] == tally.matrix().tolist()
    with Path("m.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[1:3] == [row[0] for row in rows[:2]] == ["0 =1+1", "1 a;@b"]
    assert [list(map(int, row[1:])) for row in rows] == tally.matrix().tolist()
    call("--labels", "names", "--confusion-file", "m.svg")
    assert "<!-- 2 $x^$ -->" in Path("m.svg").read_text()


def test_many_classes_give_the_commonest_mistakes():
    classifier(classes=30)
    matrix = evaluate("net.prototxt", ["weights"]).tally.matrix() * (1 - np.eye(30))
    label, taken, times = map(int, call("--confusion").splitlines()[3].split())
    assert matrix[label, taken] == times == matrix.max()


@pytest.mark.parametrize("option", [["--multiview"], ["--confusion-file", "m.csv"]])
def test_a_net_that_is_no_classifier(option):
    classifier(judge="")
    assert call() == ""
    with pytest.raises(NetrunError, match="give its TEST phase an Accuracy layer"):
        call(*option)
    assert not list(Path().glob("*m.csv*"))
