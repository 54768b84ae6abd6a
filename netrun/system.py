"""All that differs between Linux, macOS and Windows. No other module uses a name that one of them lacks.

Importing this loads no NumPy, so that a rank can choose its cores first.
"""

import ctypes
import errno
import io
import math
import mmap
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn

if sys.platform == "win32":
    import msvcrt

    import psutil
else:
    import fcntl

WINDOWS = sys.platform == "win32"

YIELD_FUNCTION = "SwitchToThread" if WINDOWS else "sched_yield"  # in C, to offer a thread's core to others
CUDA_DRIVER = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
CUDNN_PART = "cudnn_{}64_9.dll" if WINDOWS else "libcudnn_{}.so.9"
CHANGE_FOLDER = "pushd" if WINDOWS else "cd"  # the `cd` of cmd.exe stays on its drive
SCRIPT_SUFFIXES = (".bat",) if WINDOWS else ("", ".bin")  # under which a `launch_script` answers to a program's name
# Of a folder that files are moved out of. On Windows they would take its privacy with them.
DRAFTS_MODE = 0o777 if WINDOWS else 0o700

_KERNEL = Path("/")  # where Linux has proc/ and sys/
_AFFINITY_CORES = 64  # the most that an affinity of Windows' can name


def allowed_cores() -> list[int]:
    """The cores that this process may run on. Those of one NUMA node, and the threads of one core, are side by side."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0), key=_hardware_order)
    count = os.cpu_count() or 1
    if sys.platform == "win32" and count <= _AFFINITY_CORES:
        return psutil.Process().cpu_affinity()
    return list(range(count))


def usable_cores() -> int:
    """How many cores this process may run on, or its container's or job's CPU quota if that is less."""
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([len(allowed_cores()), *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def keep_to_cores(cores: Sequence[int]) -> None:
    """Run all this process's threads, and any that it starts, on these cores. macOS offers no way to."""
    if hasattr(os, "sched_setaffinity"):
        for thread in _KERNEL.glob("proc/self/task/*"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)
    elif sys.platform == "win32" and (os.cpu_count() or 1) <= _AFFINITY_CORES:
        psutil.Process().cpu_affinity(list(cores))


def usable_memory() -> int:
    """The machine's bytes of memory, or this process's container's or job's limit if that is less."""
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    if sys.platform == "win32":
        limits.append([psutil.virtual_memory().total])
    elif hasattr(os, "sysconf"):
        limits.append([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")])
    return min((size for (size,) in limits), default=sys.maxsize)


def nvidia_release() -> str:
    """The driver's release, such as 580.65.06, where the system tells it."""
    return _kernel_text("sys/module/nvidia/version").strip()


def _hardware_order(core: int) -> tuple[list[int], ...]:
    folder = f"sys/devices/system/cpu/cpu{core}"
    nodes = [int(path.name.removeprefix("node")) for path in _KERNEL.glob(f"{folder}/node[0-9]*")]
    siblings = _kernel_text(f"{folder}/topology/thread_siblings_list").replace("-", " ").replace(",", " ")
    return nodes, list(map(int, siblings.split())), [core]


def _cgroup_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each above it. Version 2 has the controller ""."""
    entries = (line.split(":", 2) for line in _kernel_text("proc/self/cgroup").splitlines())
    own = PurePosixPath(next((path for _, names, path in entries if controller in names.split(",")), "/"))
    for group in own, *own.parents:  # a container may see its own as the top
        words = " ".join(_kernel_text(f"sys/fs/cgroup/{controller}{group}/{name}") for name in files).split()
        if words and "max" not in words:
            yield list(map(int, words))


def _kernel_text(name: str) -> str:
    with suppress(OSError):
        return (_KERNEL / name).read_text("utf-8", "surrogateescape")
    return ""


def _signals(*names: str) -> tuple[int, ...]:
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


# Each has those of its signals that this system has.
HANG_UP_SIGNALS = _signals("SIGHUP")
KILL_SIGNALS = _signals("SIGKILL")
STOP_SIGNALS = _signals("SIGTERM", "SIGUSR1", "SIGBREAK")  # the last is Windows' Ctrl-Break


@contextmanager
def shielding_children(numbers: Sequence[int]) -> Iterator[None]:
    """Processes that are started meanwhile do not get these signals before they call `unshield`."""
    if sys.platform == "win32":  # only Ctrl-C can be withheld, and children never get it
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
        try:
            yield
        finally:
            ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    else:
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # starting it would unblock the signals
        before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unshield() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_SETMASK, [])


def after_fork(function: Callable[[], object]) -> None:
    """Call the function in each child that is forked from now on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Run a program in this process's place, so that it gets the terminal's signals and gives the exit status."""
    if not WINDOWS:  # whose `exec` returns to the shell at once, and splits arguments at their spaces
        os.execve(command[0], list(command), environment)
    for number in signal.SIGINT, *STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.exit(ctypes.c_int(subprocess.call(command, env=environment)).value)


def write_utf8() -> None:
    """Windows gives a redirected standard stream a code page, which lacks most characters."""
    for stream in sys.stdout, sys.stderr:
        if WINDOWS and isinstance(stream, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def command_line(*words: str | os.PathLike[str]) -> str:
    """The words, quoted for this system's shell."""
    return " ".join((_quoted_for_cmd if WINDOWS else shlex.quote)(os.fspath(word)) for word in words)


def _quoted_for_cmd(word: str) -> str:
    """Backslashes count only before a quote, and there they are doubled."""
    if word and not re.search(r'[\s"&|<>^(),;]', word):
        return word
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'


def setting_line(variable: str, value: str) -> str:
    """The shell's command that sets an environment variable."""
    return f'set "{variable}={value}"' if WINDOWS else f"export {variable}={shlex.quote(value)}"


def launch_script(command: Sequence[str], comment: str) -> str:
    """The text of a script, to be saved as UTF-8, that runs the command with its own arguments added."""
    if not WINDOWS:
        return f'#!/bin/sh\n# {comment}\nexec {command_line(*command)} "$@"\n'
    line = command_line(*command).replace("%", "%%")
    in_utf8 = "@chcp 65001 >nul\r\n" * (not line.isascii())
    return f"@rem {comment}\r\n{in_utf8}@{line} %*\r\n"


def local_address(name: str) -> str:
    """Where processes of this host meet through `multiprocessing.connection`. Only macOS needs a file for it."""
    if WINDOWS:
        return rf"\\.\pipe\{name}"
    return f"\0{name}" if sys.platform == "linux" else str(Path(tempfile.gettempdir(), name))


def share_memory(size: int, links: Sequence[Any]) -> mmap.mmap:
    """New memory, which the process at each link's other end takes with `shared_memory`. It ends with its last user."""
    from multiprocessing import reduction

    if sys.platform == "win32":
        memory = mmap.mmap(-1, size, name := f"netrun-{os.urandom(16).hex()}")
        for link in links:
            link.send(name)
            link.recv()  # the name is good only while someone has the memory
        return memory
    with _nameless_file(size) as file:
        file.truncate(size)
        for link in links:
            reduction.send_handle(link, file.fileno(), None)
        return mmap.mmap(file.fileno(), size)


def shared_memory(size: int, link: Any) -> mmap.mmap:
    from multiprocessing import reduction

    if sys.platform == "win32":
        memory = mmap.mmap(-1, size, link.recv())
        link.send(None)
        return memory
    with os.fdopen(reduction.recv_handle(link), "r+b") as file:
        return mmap.mmap(file.fileno(), size)


def _nameless_file(size: int) -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # which conda-forge's Pythons lack, even on Linux
        return os.fdopen(os.memfd_create("netrun"), "r+b")
    in_memory = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > size
    return tempfile.TemporaryFile(dir="/dev/shm" if in_memory else None)


def lock(file: IO[Any]) -> None:
    """Wait until no other process has locked the file. Closing it unlocks it."""
    if sys.platform == "win32":
        while True:
            try:
                return msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # which means that it has tried for ten seconds
                    raise
    else:
        fcntl.flock(file, fcntl.LOCK_EX)


_seeking = threading.Lock()


def read_at(file: IO[bytes], start: int, size: int) -> bytes:
    """Bytes of an unbuffered file, which other threads and forked processes may be reading too."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), size, start)
    with _seeking:
        file.seek(start)
        return file.read(size)


def copy_owner(source: Path, target: Path) -> None:
    """Give `target` the group and the owner of `source`, as far as this user, file system and system can."""
    if hasattr(os, "chown"):
        status = source.stat()
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
