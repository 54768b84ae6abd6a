"""The commands, each in a process of its own."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import system
from tests.helpers import assert_close, project, weights, write

COMMAND = [sys.executable, "-m", "netrun"]
GLOG = re.compile(r"[IW]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] (.*)")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "GLOG_minloglevel"}


def call(*arguments, status=0):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == status, done.stderr
    return done


def messages(done):
    return "\n".join(GLOG.fullmatch(line)[1] for line in done.stderr.splitlines())


def on_terminal(*arguments):
    screen, terminal = pytest.importorskip("pty", exc_type=ImportError).openpty()
    environment = ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "120", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen([*COMMAND, *arguments], stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = subprocess.run(["cat"], stdin=screen, capture_output=True, text=True).stdout
    os.close(screen)
    assert process.returncode == 0, shown
    return shown


def test_train_logs_as_caffe_does_and_test_agrees():
    log = messages(
        call(
            "train", "-solver", project("display: 20 test_iter: 3 test_interval: 40 solver_mode: GPU", test_records=12)
        )
    )
    number = r"[-+.e\d]+"
    for line in [
        "Running on the CPU, not a GPU: .*",
        "Solving .*",
        rf"Iteration 20 \({number} iter/s, {number}s/20 iters\), loss = {number}",
        rf"    Train net output #0: loss = {number} \(\* 1 = {number} loss\)",
        "Iteration 20, lr = 0.02",
        r"Iteration 40, Testing net \(#0\)",
        "    Test net output #0: accuracy = 1",
        "Snapshotting to binary proto file out.run_iter_40.caffemodel",
        "Optimization Done.",
    ]:
        assert re.search(f"^{line}$", log, re.MULTILINE), line
    scored = messages(
        call("test", "-model=net.prototxt", "--weights", "out/run_iter_40.caffemodel", "-iterations", "3")
    )
    assert scored.splitlines()[-2:] == re.findall(r"Test net output #\d: (.*)", log)[-2:]


def test_test_scores_each_record_once():
    netrun.get_solver(project("max_iter: 5")).solve()
    log = messages(call("test", "net.prototxt", "out/run_iter_5.caffemodel"))
    whole = write("whole.prototxt", Path("net.prototxt").read_text().replace("batch_size: 4", "batch_size: 10"))
    want = netrun.Net(whole, netrun.TEST, "out/run_iter_5.caffemodel").forward()["loss"]
    assert "Scored 10 records of 10" in log
    assert float(re.search("Loss: (.*)", log)[1]) == pytest.approx(want, rel=1e-4)


def test_test_refuses_layers_without_weights():
    netrun.get_solver(project("max_iter: 1")).solve()
    write("net.prototxt", Path("net.prototxt").read_text().replace('name: "scores"', 'name: "new"'))
    assert "no weights for 'new'" in call("test", "net.prototxt", "out/run_iter_1.caffemodel", status=1).stderr
    call("test", "net.prototxt", "out/run_iter_1.caffemodel", "--allow-unfilled")
    assert (
        "The layer 'new' is not in" in call("train", "solver.prototxt", "-weights", "out/run_iter_1.caffemodel").stderr
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.posix
def test_a_signal_snapshots_and_stops_and_the_run_resumes_exactly(number):
    path = project("max_iter: 100000000 display: 10")
    with subprocess.Popen([*COMMAND, "train", path], stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        next(line for line in process.stderr if "Iteration 10," in line)
        process.send_signal(number)
        rest = process.stderr.read()
    assert (process.returncode, "Optimization stopped early." in rest) == (0, True)
    [state] = Path("out").glob("*.solverstate")
    stop = int(state.stem.split("_")[-1]) + 5
    call("train", f"--solver={project(f'max_iter: {stop}')}", "-snapshot", state)
    unbroken = netrun.get_solver(path, keep=())
    unbroken.step(stop)
    assert_close(
        weights(netrun.Net("net.prototxt", netrun.TRAIN, f"out/run_iter_{stop}.caffemodel")),
        weights(unbroken.net),
        0,
        0,
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "solver.prototxt",
            "net.prototxt",
            "nett.prototxt",
            "solver.prototxt:1: 'nett.prototxt' does not exist in .+",
        ),
        ("net.prototxt", "train_lmdb", "gone", "net.prototxt:1: layer 'data': 'gone' does not exist in .+"),
        (
            "solver.prototxt",
            "momentum",
            "momentun",
            "solver.prototxt:2: .* no field 'momentun'; did you mean 'momentum'.",
        ),
        (
            "net.prototxt",
            'type: "ReLU"',
            'type: "Relu"',
            "net.prototxt:6: layer 'conv_ReLU': unknown layer type 'Relu'; did you mean 'ReLU'.",
        ),
        (
            "net.prototxt",
            '"scores" bottom',
            '"pool" bottom',
            "net.prototxt:10: layer 'loss': scores of 4 x 5 x 2 x 2.* need 16 labels, but the labels are 4",
        ),
    ],
)
def test_mistakes_give_one_line_with_the_place(file, old, new, message):
    project()
    write(file, Path(file).read_text().replace(old, new))
    assert re.fullmatch(f"netrun: error: {message}\n", call("train", "solver.prototxt", status=1).stderr)


def test_missing_arguments_and_files():
    assert "give the solver" in call("train", status=2).stderr
    assert (
        call("train", "nothing", status=1).stderr == "netrun: error: cannot read nothing: No such file or directory\n"
    )


def test_time_reports_each_layer():
    project()
    log = messages(call("time", "-model", "net.prototxt", "-iterations", "2", "--threads", "1"))
    assert "1 thread," in log
    assert float(re.search(r" conv\tbackward: (.*) ms\.", log)[1]) > 0
    assert len(re.findall("\tforward: ", log)) == 9
    assert "Average Forward-Backward: " in log


def test_a_terminal_gets_a_progress_bar():
    shown = on_terminal("train", project("max_iter: 6000 test_iter: 1 test_interval: 6000 display: 10"))
    assert all(text in shown for text in ["images/s", "/6000", "Iteration 6000, test: accuracy 1", "covers 4 records"])
    assert re.search(r"epoch \d+\.\d  loss", shown)
    assert not GLOG.search(shown)
    assert "accuracy = 1" in on_terminal("test", "net.prototxt", "out/run_iter_6000.caffemodel")
    assert "whole pass" in on_terminal("time", "net.prototxt")


def test_demo_learns_and_prints_commands_that_repeat_it():
    done = call("demo", "my demo")
    accuracy = re.findall(r"\] accuracy = (.*)", done.stderr)[-1]
    assert float(accuracy) > 0.84
    cd, _, test = (line.strip() for line in done.stdout.splitlines()[-3:])
    again = subprocess.run(
        f"{cd} && {system.command_line(sys.executable)} -m {test}",
        shell=True,
        capture_output=True,
        text=True,
        env=ENVIRONMENT,
    )
    assert f"] accuracy = {accuracy}" in again.stderr


def test_demo_takes_mnist_files_and_leaves_other_files_alone():
    from netrun.workflows.demo import write_project

    images = np.arange(3 * 12 * 12, dtype=np.uint8).tobytes()
    for split in "train", "t10k":
        Path(f"{split}-images.idx3-ubyte").write_bytes(np.array([0x803, 3, 12, 12], ">i4").tobytes() + images)
        Path(f"{split}-labels-idx1-ubyte").write_bytes(np.array([0x801, 3], ">i4").tobytes() + bytes([0, 25, 1]))
    write("net.prototxt", "mine")
    folder = write_project(Path(), Path())
    assert (folder, Path("net.prototxt").read_text()) == (Path("demo-2"), "mine")
    assert netrun.Net(folder / "net.prototxt", netrun.TEST).blobs["scores"].shape == (100, 26)
    os.truncate("t10k-images.idx3-ubyte", 100)
    assert (
        "t10k-images.idx3-ubyte is not an MNIST-format file, or is cut short"
        in call("demo", "--data", ".", status=1).stderr
    )


def test_help_imports_nothing_heavy():
    code = "import sys, netrun.cli; print(sorted({'numpy', 'numba', 'rich', 'google'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
