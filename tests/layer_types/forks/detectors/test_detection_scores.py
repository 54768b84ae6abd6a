"""mAP and IoU against their definitions, written as loops, and as a solver reports them."""

import logging

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.layer_types.forks.detectors.average_precision import average_precisions, match_detections
from netrun.solver import Listener
from tests.boxes import overlap, random_truths
from tests.helpers import build, layer, source, write


def detections_near(truths, random, count):
    rows = truths[random.integers(0, len(truths), count), :7]
    rows[:, 2] = random.random(count)
    rows[:, 3:] += random.normal(0, 0.03, (count, 4))
    rows[::5, 1] = 1
    return rows


@pytest.mark.parametrize("count_difficult", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_verdicts(seed, count_difficult):
    random = np.random.default_rng(seed)
    truths = random_truths(random, [4, 0, 7], 4)
    found = np.vstack([detections_near(truths[:11], random, 40), [1, 2, 0.5, 0, 0, 1, 1], [2, *[-1] * 6]])
    counted = truths[count_difficult | (truths[:, 7] == 0)]
    want, taken = [(-1, kind, sum(counted[:, 1] == kind), -1, -1) for kind in (1, 2, 3)], set()
    for row in sorted(found[:-1].tolist(), key=lambda row: (*row[:2], -row[2])):
        near = [(overlap(row[3:], true[3:7]), i) for i, true in enumerate(truths) if list(true[:2]) == row[:2]]
        best, index = max(near, default=(0, 0))
        if best < 0.5:
            want.append((*row[:3], 0, 1))
        elif truths[index, 7] and not count_difficult:
            want.append((*row[:3], 0, 0))
        else:
            want.append((*row[:3], index not in taken, index in taken))
            taken.add(index)
    np.testing.assert_allclose(match_detections(found, truths, [1, 2, 3], 0.5, count_difficult), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("version", "want"),
    [("Integral", (1 + 2 / 4 + 3 / 5) / 4), ("MaxIntegral", (1 + 2 * 3 / 5) / 4), ("11point", (3 + 5 * 3 / 5) / 11)],
)
def test_average_precision(version, want):
    totals = [(-1, 1, 3, -1, -1), (-1, 2, 0, -1, -1), (-1, 3, 2, -1, -1), (-1, 1, 1, -1, -1)]
    judged = [(0, 1, 1 - rank / 10, hit, 1 - hit) for rank, hit in enumerate([1, 0, 0, 1, 1, 0])]
    got = average_precisions(np.array([*totals, *judged[::-1], (0, 1, 0.95, 0, 0), (0, 2, 1, 0, 1)]), version)
    assert got == pytest.approx({1: want, 2: np.nan, 3: 0}, nan_ok=True)


def evaluating(options=""):
    text = source("found", 1, 1, 1, 7) + source("truths", 1, 1, 1, 8)
    return text + layer("DetectionEvaluate", "found truths", "eval", f"detection_evaluate_param {{ {options} }}")


def test_a_file_of_sizes_makes_overlaps_count_whole_pixels():
    write("sizes", "a 10 10\n\nb c 1000 500\n")
    net = build(evaluating('num_classes: 2 name_size_file: "sizes"'))
    net.blobs["found"].data[...] = 0, 1, 0.9, 0, 0, 0.4, 0.18
    net.blobs["truths"].data[...] = 0, 1, 0, 0, 0, 0.4, 0.4, 0
    assert [net.forward()["eval"][0, 0, 1, 3] for _ in range(3)] == [1, 0, 1]  # 2.8 of 5 rows, and then 181 of 401
    write("sizes", "a 10\n")
    with pytest.raises(NetrunError, match="sizes:1: expected an image's name, height and width"):
        build(evaluating('num_classes: 2 name_size_file: "sizes"'))


@pytest.mark.parametrize(("label", "cause"), [(0, "which is the background's"), (2, "but num_classes is 2")])
def test_a_label_that_is_no_class(label, cause):
    net = build(evaluating("num_classes: 2"))
    net.blobs["truths"].data[..., 1] = label
    with pytest.raises(NetrunError, match=f"a box has the label {label}, {cause}"):
        net.forward()


def solver_for(text, options=""):
    write("test.prototxt", text)
    write("train.prototxt", source("x", 1) + layer("EuclideanLoss", "x x", "loss"))
    nets = 'train_net: "train.prototxt" test_net: "test.prototxt" test_iter: 2 test_interval: 1 lr_policy: "fixed"'
    return netrun.get_solver(write("solver.prototxt", f"{nets} {options}"))


def test_a_solver_logs_the_map(caplog):
    solver = solver_for(evaluating("num_classes: 3"), 'eval_type: "detection" show_per_class_result: true')
    solver.test_nets[0].blobs["found"].data[...] = 0, 1, 0.9, 0, 0, 0.4, 0.4
    solver.test_nets[0].blobs["truths"].data[...] = 0, 1, 0, 0, 0, 0.4, 0.4, 0
    with caplog.at_level(logging.INFO, "netrun"):
        solver.step(1)
    assert caplog.messages[1:4] == ["class1: 1", "class2: 0", "    Test net output #0: eval = 0.5"]
    with pytest.raises(NetrunError, match="unknown ap_version '11Point'"):
        solver_for(evaluating("num_classes: 3"), 'ap_version: "11Point"')


def test_seg_accuracy():
    text = source("x", 1, 4, 2, 4) + source("label", 1, 1, 2, 4)
    solver = solver_for(
        text + layer("SegAccuracy", "x label", "a iou", "seg_accuracy_param { ignore_label: [255, 9] }")
    )
    solver.test_nets[0].blobs["x"].data[...] = np.eye(4)[[0, 0, 1, 1, 1, 2, 3, 3]].T.reshape(4, 2, 4)
    solver.test_nets[0].blobs["label"].data.flat = 0, 0, 0, 1, 1, 1, 255, 9
    got, listener = [], Listener()
    listener.tested = lambda iteration, index, scores: got.extend(score.value for score in scores)
    solver.listeners.append(listener)
    solver.step(1)
    assert got == pytest.approx([4 / 6, 2 / 3, (2 / 3 + 2 / 4 + 0 + 1) / 4, (2 / 3 + 2 / 4 + 0) / 3])
