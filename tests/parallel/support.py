"""Starts real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NETRUN = [sys.executable, "-m", "netrun"]


def environment():
    inherited = {name: value for name, value in os.environ.items() if name != "GLOG_minloglevel"}
    return inherited | {"PYTHONPATH": os.pathsep.join([*filter(None, [os.environ.get("EMU_BUILD")]), str(ROOT)])}


def mpiexec(ranks):
    pytest.importorskip("mpi4py")
    return [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-n", str(ranks)]


def training(how, ranks=2):
    """The command, without its solver."""
    command = [*NETRUN, "train", "--threads", "1"]
    return [*mpiexec(ranks), *command] if how == "mpi" else [*command, "--workers", str(ranks)]


def call(*command, ok=True, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=environment() | variables, timeout=600)
    assert (done.returncode == 0) == ok, done.stderr
    return done.stdout + done.stderr
