"""The disk cache of kernels: damaged, unwritable, and filled by several processes at once."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import types

from netrun.backends.cpu.jit.compiler import sources_digest
from netrun.backends.cpu.jit.kernel_cache import cached_cfunc
from tests.helpers import write
from tests.parallel.support import environment


def compiled(factor=3, folder="cache/kernels"):
    def scale(x):
        return factor * x

    kernel = cached_cfunc(scale, types.int64(types.int64), {}, Path(folder))
    assert kernel.ctypes(5) == 5 * factor
    return kernel


def test_each_closure_is_compiled_once():
    assert [compiled(factor).cache_hits for factor in (3, 4, 3, 4)] == [0, 0, 1, 1]


def test_an_edit_at_any_depth_changes_the_key():
    Path("cpu/conv/direct").mkdir(parents=True)
    keys = set()
    for name in "cpu/pool.py", "cpu/conv/direct/kernel.py":
        for text in "1", "2":
            write(name, text)
            keys.add(sources_digest(Path("cpu")))
    assert len(keys) == 4


def flipped(content):
    damaged = bytearray(content)
    damaged[np.random.default_rng(0).integers(len(content))] ^= 1
    return damaged


@pytest.mark.parametrize("damage", [flipped, lambda content: content[:-9], lambda content: b""])
def test_a_damaged_file_is_compiled_again_and_replaced(damage):
    compiled()
    [path] = Path("cache/kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiled().cache_hits for _ in range(2)] == [0, 1]


def test_one_kernels_file_is_never_taken_for_anothers():
    compiled(3), compiled(4)
    first, second = Path("cache/kernels").iterdir()
    first.write_bytes(second.read_bytes())
    assert compiled(3).cache_hits + compiled(4).cache_hits == 1


def test_kernels_work_where_nothing_can_be_written(logged):
    write("file", "")
    assert [compiled(folder="file/netrun/kernels").cache_hits for _ in range(2)] == [0, 0]
    assert logged.text.count(f"Cannot write in {Path('file/netrun')}") == 1


def test_processes_compile_at_once():
    code = "from tests.backends.cpu.test_kernel_cache import compiled; [compiled(factor) for factor in range(8)]"
    processes = [subprocess.Popen([sys.executable, "-c", code], env=environment()) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert [compiled(factor).cache_hits for factor in range(8)] == [1] * 8
    assert len(list(Path("cache/kernels").iterdir())) == 8
