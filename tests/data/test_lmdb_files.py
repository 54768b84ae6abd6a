"""netrun's reader of LMDBs agrees with the library, and meets damage, writers and scripts' handles without a crash."""

import contextlib
import os
import shutil
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest

from netrun import NetrunError
from netrun.data.database import open_database
from netrun.formats import hdf5_files
from netrun.formats.datasets import datum, leveldb
from tests.helpers import build, data, layer, write

# LMDB 1.0 does not open a database under Wine.
ENGINES = [{}, pytest.param({"lib_version": 1}, marks=pytest.mark.posix)][
    : 1 + (int(lmdb.__version__.split(".")[0]) >= 3)
]


def put(environment, records):
    with environment.begin(write=True) as transaction:
        for key, value in records:
            transaction.put(key, value)


def counted(first, stop, size=100):
    return [(b"%08d" % i, bytes([i % 251]) * size) for i in range(first, stop)]


def environment(name="db", **options):
    return lmdb.open(name, map_size=2**28, sync=False, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(4))
def test_random_databases_read_as_the_library_reads_them(seed, engine):
    random = np.random.default_rng(seed)
    with environment(**engine) as written:
        for _ in range(3):
            sizes = random.choice([0, 9, 700, 2030, 5000], [1, 40, 900, 3000][seed])
            records = [(random.bytes(random.integers(1, 300)), random.bytes(size)) for size in sizes]
            put(written, records)
            with written.begin(write=True) as transaction:
                for key, _ in records[1::3]:
                    transaction.delete(key)
        want = list(written.begin().cursor())
    database = open_database(Path("db"))
    assert (database.size, list(database.items())) == (len(want), want)
    for start, count in random.integers(0, len(want), (10, 2)).tolist():
        *records, after = (want * 3)[start : start + count + 2]
        got, next_key = database.read(want[start][0], count + 1, lazy=start % 2)
        assert ([(key, bytes(value)) for key, value in got], next_key) == (records, after[0])
        assert database.key_after(want[start][0], count + 1) == after[0]


@pytest.mark.parametrize("size", [100, 3000])
def test_each_zeroed_garbled_or_missing_page_gives_an_error_or_every_key(size):
    with environment() as written:
        put(written, want := counted(0, 60000 // size, size))
        used = (written.info()["last_pgno"] + 1) * written.stat()["psize"]
    os.truncate("db/data.mdb", used)  # on Windows it is as long as its map
    whole, random, errors = Path("db/data.mdb").read_bytes(), np.random.default_rng(0), 0
    for at in range(0, len(whole), 4096):
        rest = whole[at + 4096 :]
        for tail in b"", bytes(4096) + rest, random.bytes(4096) + rest:
            Path("db/data.mdb").write_bytes(whole[:at] + tail)
            try:
                assert [key for key, _ in open_database(Path("db")).items()] == [key for key, _ in want]
                assert tail
            except NetrunError as error:
                errors += "LMDB db" in str(error)
        garbled = bytearray(whole)
        garbled[at + 8 : at + 40] = random.bytes(32)
        Path("db/data.mdb").write_bytes(garbled)
        with contextlib.suppress(NetrunError):
            list(open_database(Path("db")).items())
    assert errors >= len(whole) // 4096 + 6


@pytest.mark.parametrize("lazy", [False, True])
def test_a_file_that_is_cut_while_it_is_open_gives_an_error(lazy):
    with environment() as written:
        put(written, counted(0, 50, 20000))
    database = open_database(Path("db"))
    found, _ = database.read(b"", 40, lazy)
    os.truncate("db/data.mdb", 300000)
    with pytest.raises(NetrunError, match="the LMDB db is cut short"):
        [bytes(value) for _, value in (found if lazy else database.read(b"", 40)[0])]


@pytest.mark.parametrize("size", [100, 20000])
def test_an_epoch_keeps_its_records_while_a_script_appends(size):
    with environment() as written:
        put(written, want := counted(0, 90, size))
        database, key, got = open_database(Path("db")), b"", []
        for step in range(18):
            put(written, counted(90 + 20 * step, 110 + 20 * step, size))
            records, key = database.read(key, 10, lazy=True)
            got += [(key, bytes(value)) for key, value in records]
    assert got == want * 2


def test_pages_that_a_writer_reuses_during_a_read_are_read_again(monkeypatch):
    with environment() as written:
        put(written, counted(0, 200, 3000))
        database = open_database(Path("db"))
        gather, commits = database._reader._gather, iter(range(6))

        def overtaken(parts):
            for round_ in commits:
                put(written, [(key, b"%d" % round_ * 3000) for key, _ in counted(0, 200)])
            return gather(parts)

        monkeypatch.setattr(database._reader, "_gather", overtaken)
        assert {value for _, value in database.read(b"", 200)[0]} == {b"5" * 3000}


def test_a_script_opens_an_lmdb_before_and_after_a_net_does():
    with environment() as before:
        put(before, [(b"0", datum.encode(np.full((1, 1, 1), 9, np.uint8), 4))])
        net = build(data("db", 1))
        assert net.forward()["label"] == 4
    with environment() as after:
        assert (after.stat()["entries"], net.forward()["data"]) == (1, 9)


@pytest.mark.parametrize("options", [{"mode": "r"}, {"mode": "r+"}, {"mode": "r+", "locking": False}])
def test_a_script_opens_hdf5_files_before_and_after_a_net_does(options):
    with h5py.File("a.h5", "w") as file:
        file["x"] = [[1.0], [2.0]]
    text = layer("HDF5Data", "", "x", f'hdf5_data_param {{ source: "{write("list", "a.h5")}" batch_size: 1 }}')
    text += layer("Bias", "x", "y")
    with h5py.File("a.h5", **options) as own:
        net = build(text)
        assert (net.forward()["y"], own["x"][1]) == (1, 2)
    net.save_hdf5("w.h5")
    with h5py.File("a.h5", "r+"), h5py.File("w.h5", **options):
        net.copy_from("w.h5")
        assert net.forward()["y"] == 2


def test_a_leveldb_whose_tables_are_replaced_is_read_on():
    pytest.importorskip("cramjam")
    shutil.copytree(Path(__file__).parent / "leveldb/mixed", "level")
    want, database = list(open_database(Path("level")).items()), open_database(Path("level"))
    for table in Path("level").glob("*.ldb"):
        table.rename(table.with_suffix(".sst"))  # as after a compaction, the same records are in other files
    leveldb._stretch.cache_clear()
    assert list(database.items()) == want


def test_a_full_disk_leaves_an_hdf5_file_with_its_earlier_rows():
    resource = pytest.importorskip("resource")
    rows, limits = np.arange(6000, dtype="f").reshape(3, -1), resource.getrlimit(resource.RLIMIT_FSIZE)
    for _ in range(2):
        hdf5_files.append_rows(Path("o.h5"), {"x": rows, "y": rows[:, 0]})
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("o.h5").stat().st_size + 100, limits[1]))
    try:
        with pytest.raises(NetrunError, match=r"cannot write o\.h5: File too large"):
            hdf5_files.append_rows(Path("o.h5"), {"x": rows.repeat(500, 0)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with h5py.File("o.h5") as file:
        assert (file["x"][:].tolist(), file["y"][:].tolist()) == (rows.tolist() * 2, rows[:, 0].tolist() * 2)
