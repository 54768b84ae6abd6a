"""What differs between systems is in netrun/system.py, and netrun runs without the names that some lack."""

import ast
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from netrun import system
from netrun.parallel.local import LocalTeam, new_uid
from tests.helpers import project, write
from tests.parallel.support import NETRUN, call, environment
from tests.test_layout import TREES

# What every system has, and means the same by. Add a name once Python's docs give it no "Availability".
EVERYWHERE = {
    "os": "O_RDONLY PathLike R_OK SEEK_CUR SEEK_END SEEK_SET W_OK X_OK _exit access close devnull dup dup2 environ "
    "fsdecode fsencode fspath fstat fsync getcwd getpid open path pathsep scandir sep truncate urandom walk",
    "signal": "SIGINT SIG_IGN signal strsignal",
}
NOT_EVERYWHERE = re.compile(
    r"(fcntl|grp|msvcrt|psutil|pty|pwd|resource|select|termios|tty|winreg)(\..*)?|shlex\.(join|quote)"
    r"|ctypes\.(windll|WinDLL)|mmap\.(MAP|PROT|MADV)_.*|socket\.AF_UNIX|sys\.platform|platform\.system"
)
SYSTEMS_TEXT = re.compile(r"^/(bin|dev|proc|sys|tmp|usr)\b|\.(so(\.\d+)*|dll|dylib)$|^(fork|AF_UNIX|sched_yield)$")
MACOS_LACKS = "os.memfd_create os.sched_getaffinity os.sched_setaffinity"
WINDOWS_LACKS = "os.chown os.fork os.pread os.register_at_fork os.sysconf signal.SIGHUP signal.SIGUSR1"


def unportable(tree):
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Import():
                names = [alias.name for alias in node.names]
            case ast.ImportFrom():
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute(value=ast.Name(id=module)):
                names = [f"{module}.{node.attr}"]
            case ast.Constant(value=str(text)) if SYSTEMS_TEXT.search(text):
                yield text
            case ast.Call(func=ast.Attribute(attr="read_text" | "write_text" as method)):
                if len(node.args) <= (method == "write_text") and "encoding" not in [k.arg for k in node.keywords]:
                    yield f"{method} with no encoding"
        for name in names:
            module, _, member = name.partition(".")
            unlisted = module in EVERYWHERE and member and member not in EVERYWHERE[module].split()
            if unlisted or (NOT_EVERYWHERE.fullmatch(name) and ("." not in name or module in sys.stdlib_module_names)):
                yield name


def test_no_other_module_uses_what_a_system_lacks():
    found = {name: set(unportable(tree)) for name, tree in TREES.items()}
    assert {"fcntl", "os.sched_getaffinity", "libcuda.so.1", "/dev/shm", "sys.platform"} <= found.pop("netrun.system")
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.posix
def test_two_workers_train_without_the_names_that_macos_or_windows_lacks():
    names = (name.split(".") for name in f"{MACOS_LACKS} {WINDOWS_LACKS}".split())
    # The standard library goes by sys.platform, so it is loaded first.
    loaded = "import asyncio, concurrent.futures.thread, multiprocessing.resource_tracker, os, random, signal\n"
    write("sitecustomize.py", loaded + "".join(f"vars({module}).pop({name!r}, None)\n" for module, name in names))
    path = os.pathsep.join([str(Path.cwd()), environment()["PYTHONPATH"]])
    assert call(sys.executable, "-c", "import os; print(hasattr(os, 'fork'))", PYTHONPATH=path) == "False\n"
    assert "Optimization Done." in call(*NETRUN, "train", project("max_iter: 2"), "--workers", "2", PYTHONPATH=path)


@pytest.mark.posix
def test_ranks_meet_as_on_macos_and_leave_no_file(monkeypatch):
    def summed(rank):
        LocalTeam(uid, rank, 2).add(values := np.float32([rank + 1]), 1)
        return values.item()

    monkeypatch.setattr(sys, "platform", "darwin")
    uid = new_uid()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(summed, [1, 0])) == [3, 3]
    address = Path(system.local_address(f"netrun-{uid.partition('-')[0]}"))
    assert address.parent.is_dir() and not address.exists()


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Returns a function that writes files of /proc and /sys, on a machine of eight cores."""

    def mock(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            write(name, f"{text}\n")

    monkeypatch.setattr(system, "_KERNEL", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    return mock


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 1000, "cpu.max": "250 100"}),
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/memory.max": 5000,
                "slurm/job_7/memory.max": 1000,
                "slurm/job_7/cpu.max": "max 100",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "300 100",
                "slurm/job_8/memory.max": 10,
            },
        ),
        (
            "7:cpuset:/other\n5:memory:/slurm/job_7\n3:cpu,cpuacct:/docker/unseen\n0::/",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": 1000,
                "cpu/cpu.cfs_quota_us": 300,
                "cpu/cpu.cfs_period_us": 100,
            },
        ),
    ],
)
def test_the_limits_are_the_least_of_the_processs_cgroup_and_those_above_it(kernel, groups, files):
    kernel({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert (system.usable_memory(), system.usable_cores()) == (1000, 3)


def test_a_cgroup_without_limits_leaves_the_machines(kernel):
    kernel({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100})
    assert system.usable_cores() == 8
    assert 2**28 < system.usable_memory() < 2**50


def test_cores_are_ordered_by_numa_node_with_siblings_together(kernel):
    for core in range(8):
        folder, first = f"sys/devices/system/cpu/cpu{core}", core % 4
        kernel({f"{folder}/node{core % 2}": "", f"{folder}/topology/thread_siblings_list": f"{first},{first + 4}"})
    assert system.allowed_cores() == [0, 4, 2, 6, 1, 5, 3, 7]


def test_the_shell_and_a_script_pass_words_on_unchanged():
    words = ["two words", "a&b", "(x);y", "it's", "C:\\my data\\", "a&b\\", ""]
    command = [sys.executable, "-c", "import sys; print(sys.argv[1:])"]
    script = Path(f"show{system.SCRIPT_SUFFIXES[0]}").resolve()
    script.write_bytes(system.launch_script(command, "Shows its arguments.").encode())
    script.chmod(0o755)
    for start in command, [script]:
        assert subprocess.check_output(system.command_line(*start, *words), shell=True, text=True) == f"{words}\n"


def test_a_lock_is_held_until_its_file_closes():
    order = []

    def take():
        with Path("lock").open("ab") as file:
            system.lock(file)
            order.append("second")

    with ThreadPoolExecutor(1) as threads, Path("lock").open("ab") as file:
        system.lock(file)
        with pytest.raises(TimeoutError):
            threads.submit(take).result(0.1)
        order.append("first")
    assert order == ["first", "second"]
