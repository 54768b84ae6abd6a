"""Starts real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from netrun import system
from tests.helpers import data, dense, layer, project, write

ROOT = Path(__file__).parents[2]
NETRUN = [sys.executable, "-m", "netrun"]
OPEN_MPI = Path(sys.executable).with_name("ompi_info").exists()


def environment():
    inherited = {name: value for name, value in os.environ.items() if name != "GLOG_minloglevel"}
    return inherited | {"PYTHONPATH": os.pathsep.join([*filter(None, [os.environ.get("EMU_BUILD")]), str(ROOT)])}


def mpiexec(ranks):
    """The launcher in this environment, which is MPICH's or Open MPI's."""
    if system.WINDOWS:
        pytest.skip("pip has no MPI launcher for Windows")
    program = Path(sys.executable).with_name("mpiexec")
    if OPEN_MPI:
        return [program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
    return [program, "-hosts", "127.0.0.1", "-n", str(ranks)]


def with_layer(name, settings, text=""):
    """A solver whose net has this one of the Python layers, with this param_str."""
    path = project(settings)
    python = f'python_param {{ module: "tests.parallel.layers" layer: "{name}" param_str: "{text}" }}'
    net = data("train_lmdb", 4, "scale: 0.001") + layer("Python", "data", "same", python) + dense("same", "scores", 3)
    write("net.prototxt", net + layer("SoftmaxWithLoss", "scores label", "loss"))
    return path


def training(how, ranks=2):
    """The command, without its solver."""
    command = [*NETRUN, "train", "--threads", "1"]
    return [*mpiexec(ranks), *command] if how == "mpi" else [*command, "--workers", str(ranks)]


def call(*command, ok=True, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=environment() | variables, timeout=600)
    assert (done.returncode == 0) == ok, done.stderr
    return done.stdout + done.stderr
