import math
from pathlib import Path

import pytest
from click.testing import CliRunner

from netrun.cli import netrun
from netrun.errors import NetrunError
from netrun.formats.metrics import read_curves
from netrun.workflows.plot import arrange, plot
from tests.helpers import write

LOG = """\
I0102 05:12:59.816812 18979 solver.cpp:330] Iteration 0, Testing net (#0)
I0102 05:12:59.816913 18979 solver.cpp:397]     Test net output #0: accuracy = 0.25
I0102 05:12:59.816926 18979 solver.cpp:397]     Test net output #1: loss = 1.29747 (* 1 = 1.29747 loss)
I0102 05:12:59.816812 18979 solver.cpp:330] Iteration 0, Testing net (#1)
I0102 05:12:59.816913 18979 solver.cpp:397]     Test net output #0: by class = 0.5
I0102 05:12:59.816913 18979 solver.cpp:397]     Test net output #1: by class = 0.1
I0102 05:12:59.816913 18979 solver.cpp:397]     Test net output #2: loss3/top-5 = 0.75
I0102 05:12:59.816952 18979 solver.cpp:218] Iteration 0 (-7.00649e-45 iter/s, 0s/2 iters), loss = 1.14125
I0102 05:12:59.816960 18979 solver.cpp:237]     Train net output #0: loss = 3.8 (* 0.3 = 1.14125 loss)
I0102 05:12:59.816967 18979 sgd_solver.cpp:105] Iteration 0, lr = 0.1
I0102 05:12:59.817011 18979 solver.cpp:218] Iteration 2, loss = 1.34399
I0102 05:12:59.817197 18979 sgd_solver.cpp:46] MultiStep Status: Iteration 2, step = 1
I0102 05:12:59.817020 18979 sgd_solver.cpp:105] Iteration 2, lr = 1e-05
"""
CURVES = {
    "test accuracy": {0: 0.25},
    "test loss": {0: 1.29747},
    "test#1 loss3/top-5": {0: 0.75},
    "loss": {0: 1.14125, 2: 1.34399},
    "train loss": {0: 3.8},
    "lr": {0: 0.1, 2: 1e-5},
}
CSV = "iteration,lr,loss,test accuracy\n0,,,0.5\n0,0.1,2,\n10,0.1,1,\n"


def curves(name, text):
    Path(name).write_bytes(text.encode())
    return read_curves(Path(name))


@pytest.mark.parametrize("text", [LOG, "\ufeff" + LOG.replace("\n", " \r\n\r\n")])
def test_caffes_log(text):
    assert curves("log", text) == CURVES


def test_the_logs_of_older_versions_and_forks():
    text = "Iteration 5, Testing net\nTest score #0: 0.9\n"
    text += "Iteration 5 (5 iter/s, 20s/100 iter), 0.1/10ep, loss = -nan\nIteration 5, lr = 0.01, m = 0.9, wd = 1\n"
    got = curves("log", text)
    assert math.isnan(got.pop("loss")[5])
    assert got == {"test score #0": {5: 0.9}, "lr": {5: 0.01}}


def test_a_resumed_run_replaces_what_it_repeats():
    text = "".join(f"Iteration {at}, loss = {loss}\n" for at, loss in [(0, 5), (2, 4), (4, 3), (6, 9), (3, 2), (5, 1)])
    assert curves("log", text) == {"loss": {0: 5, 2: 4, 3: 2, 5: 1}}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n") + ",,,\r\n",
        CSV.replace(",", ";"),
        CSV.replace(",", ";").replace(".", ",").replace("0,1", "1,00E-01"),
        CSV.replace(",", "\t").replace(".", ","),
        CSV.replace("0.1", '"0,1"'),
        'notes; mine,iteration,lr,loss,test accuracy,\n"a, b",0,,,0.5,\n,0,0.1,2,,why?\nbest,10,0.1,1,,7\n',
    ],
)
def test_a_csv_that_a_spreadsheet_has_saved(text):
    assert curves("a.CSV", text) == curves("b.csv", CSV)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("log", "net: 'net.prototxt'", "log has no figures from training"),
        ("a.csv", "x,y\n1,2\n", "a.csv is not a file of metrics"),
        ("a.csv", CSV + "20,fast,1,\n", "a.csv:5: expected a number in the column 'lr', but got 'fast'"),
        ("a.csv", CSV + "20,0,1,2,5\n", "a.csv:5: the row does not have one cell for each column"),
    ],
)
def test_other_files_are_refused(name, text, message):
    with pytest.raises(NetrunError, match=message):
        plot([write(name, text)], "out.png")
    assert [path.name for path in Path().iterdir()] == [name]


def test_outputs_go_to_the_panel_that_their_names_suggest():
    panels = arrange([CURVES | {"test perplexity": {0: 9}}])
    assert [(title, [line.name for line in lines]) for title, lines in panels.items()] == [
        ("Loss", ["train", "test loss"]),
        ("Accuracy", ["test accuracy", "test#1 loss3/top-5"]),
        ("perplexity", ["test perplexity"]),
        ("Learning rate", ["lr"]),
    ]


def test_runs_are_drawn_together_under_their_names():
    runs = write("_a$^$&.log", LOG), write("b_metrics.csv", CSV)
    assert CliRunner().invoke(netrun, ["plot", *runs, "-o", "both.svg", "--log-loss"]).output == "Wrote both.svg\n"
    drawn = Path("both.svg").read_text()
    assert all(f"<!-- {text} -->" in drawn for text in ("_a$^$&amp;: test loss", "b: train", "Learning rate"))


def test_early_iterations_can_be_left_out():
    plot([write("log", LOG)], "late.svg", start=1)
    assert [title in Path("late.svg").read_text() for title in ("Loss", "Accuracy")] == [True, False]
    with pytest.raises(NetrunError, match="no run has figures from iteration 3 on"):
        plot(["log"], "later.svg", start=3)


def test_an_input_is_never_overwritten():
    with pytest.raises(NetrunError, match="is also an input"):
        plot([write("log.svg", LOG)], "log.svg")
    assert Path("log.svg").read_text() == LOG


@pytest.mark.parametrize(
    "text",
    [
        "ITERATION,Loss,Test acc\n100,0.5,\n2000,,0.75\n",
        'My run\n"Iteration",\n\niteration,loss,test acc\n100.0,0.5,\n2000.000,,0.75\n',
        'iteration,loss,test acc\n100,0.5,\n"2,000",,0.75\n',
        "iteration;loss;test acc\n100,0;0,5;\n2.000;;0,75\n",
    ],
)
def test_metrics_are_read_as_people_save_them(text):
    assert read_curves(Path(write("run.csv", text))) == {"loss": {100: 0.5}, "test acc": {2000: 0.75}}


def test_an_iteration_that_could_be_two_numbers_is_refused():
    with pytest.raises(NetrunError, match=r"run\.csv:2: the iteration '2\.000' may have decimals or thousands"):
        read_curves(Path(write("run.csv", "iteration,loss\n2.000,0.5\n")))
