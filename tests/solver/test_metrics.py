import csv
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import netrun
from netrun.cli import netrun as command
from netrun.formats.metrics import read_curves, read_rows
from netrun.solver import Listener
from netrun.solver.metrics import Metrics
from tests.helpers import exact, project, write

SETTINGS = "display: 2 test_interval: 5 test_iter: 2 snapshot: 5"
CSV = Path("out/run_metrics.csv")


class Crash(Listener):
    def __init__(self, at):
        self.at = at

    def stepped(self, iteration, loss, rate):
        if iteration == self.at:
            raise InterruptedError


def train(settings="max_iter: 20", resume=None, crash=None, tensorboard=False, base=SETTINGS):
    solver = netrun.Solver(project(f"{base} {settings}"), backend=exact())
    solver.listeners += (metrics := Metrics(solver, Path("out/run"), tensorboard)), Crash(crash)
    try:
        solver.solve(resume and f"out/run_iter_{resume}.solverstate")
    except InterruptedError:
        assert crash
        metrics._files.close()  # as the end of its process would; Windows renames no open file


def kept():
    return sorted(path.name for path in Path("out").glob("*_metrics.previous-*"))


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, curve in want.items():
        assert got[name] == pytest.approx(curve, rel=1e-4), name


def test_the_file_has_what_the_log_has(logged):
    train()
    curves = read_curves(CSV)
    assert list(curves["loss"]) == list(range(0, 21, 2))
    assert list(curves["test accuracy"]) == [0, 5, 10, 15, 20]
    assert_same(curves, read_curves(Path(write("log", "\n".join(logged.messages)))))


def test_a_run_without_display_still_records_its_loss():
    train("max_iter: 7", base="")
    assert {name: len(curve) for name, curve in read_curves(CSV).items()} == {"lr": 7, "loss": 7}


def test_a_run_that_goes_on_has_the_figures_of_an_unbroken_one():
    train("max_iter: 10")
    train(resume=10)
    assert kept() == []
    rows, curves = read_rows(CSV), read_curves(CSV)
    seconds = [float(row["seconds"]) for row in rows]
    assert seconds == sorted(seconds)
    train()
    assert [row["iteration"] for row in rows] == [row["iteration"] for row in read_rows(CSV)]
    assert_same(curves, read_curves(CSV))


def test_a_file_cut_short_anywhere_in_its_last_rows_resumes():
    train(crash=13)
    content = CSV.read_bytes()
    train(resume=10)
    want = read_curves(CSV)
    for cut in np.random.default_rng(0).integers(1, 90, 6):
        CSV.write_bytes(content[:-cut])
        train(resume=10)
        assert_same(read_curves(CSV), want)


def test_going_back_to_an_earlier_snapshot_keeps_the_abandoned_rows():
    train()
    before = CSV.read_bytes()
    train("max_iter: 10 base_lr: 0.5", resume=5)
    assert Path("out/run_metrics.previous-1.csv").read_bytes() == before
    assert read_curves(CSV)["lr"] == {0: 0.02, 2: 0.02, 4: 0.02, 6: 0.5, 8: 0.5}


def test_a_run_finds_its_rows_after_a_fresh_run_has_set_them_aside():
    train("max_iter: 10")
    first = read_curves(CSV)["lr"]
    train("random_seed: 4 base_lr: 0.01", crash=3)
    second = CSV.read_bytes()
    train(resume=10)
    assert read_curves(CSV)["lr"] == first | dict.fromkeys(range(10, 20, 2), 0.02)
    assert Path("out/run_metrics.previous-2.csv").read_bytes() == second


@pytest.mark.parametrize("resume", [None, 5])
def test_a_file_of_another_kind_is_kept(resume):
    train("max_iter: 5")
    CSV.write_bytes(b"my notes\xff")
    train("max_iter: 6", resume)
    assert Path("out/run_metrics.previous-1.csv").read_bytes() == b"my notes\xff"


def test_a_run_goes_on_from_a_file_that_a_spreadsheet_has_saved_and_keeps_its_notes():
    train("max_iter: 5")
    saved = CSV.read_text().replace(",", ";").replace(".", ",").replace("\n", ";note\n")
    CSV.write_text(saved)
    train("max_iter: 8", 5)
    assert Path("out/run_metrics.previous-1.csv").read_text() == saved
    assert list(read_curves(CSV)["lr"]) == [0, 2, 4, 6]


def test_names_stay_text_in_a_spreadsheet():
    project(SETTINGS + " max_iter: 1")
    write("net.prototxt", Path("net.prototxt").read_text().replace('"accuracy"', r'"=1+1;=é,\"\n@x"'))
    solver = netrun.Solver("solver.prototxt", backend=exact())
    solver.listeners.append(Metrics(solver, Path("out/run")))
    solver.solve()
    with CSV.open(encoding="utf-8", newline="") as file:
        assert 'test =1+1;=é,"\n@x' in next(csv.reader(file))
    assert len(read_curves(CSV)['test =1+1;=é,"\n@x']) == 1


def test_training_goes_on_where_the_file_cannot_be_written(logged):
    write("out", "")
    train("max_iter: 3 snapshot_after_train: false snapshot_prefix: 'x'", base="display: 1")
    assert logged.text.count("training goes on without") == 1
    assert "Optimization Done" in logged.text


def shown(folder="out/run_tensorboard"):
    events = EventAccumulator(folder).Reload()
    return {
        tag.replace("/", " "): [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def test_tensorboard_shows_the_unbroken_run():
    train("max_iter: 5")
    train(resume=5, crash=13, tensorboard=True)
    train(resume=10, tensorboard=True)
    want = read_curves(CSV)
    assert {name: [step for step, _ in points] for name, points in shown().items()} == {
        name: list(curve) for name, curve in want.items()
    }
    assert_same({name: dict(points) for name, points in shown().items()}, want)
    train("max_iter: 2", tensorboard=True)
    assert len(shown()["lr"]) == 1
    assert len(shown("out/run_tensorboard.previous-1")["lr"]) == 10


def test_the_train_command_records_and_resumes():
    for iterations in 4, 8:
        arguments = "train", project(f"display: 2 max_iter: {iterations}"), "--tensorboard", "--resume"
        CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert list(read_curves(CSV)["lr"]) == [step for step, _ in shown()["lr"]] == [0, 2, 4, 6]
    assert kept() == []
