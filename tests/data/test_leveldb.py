import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from netrun import NetrunError
from netrun.data.database import open_database
from tests.data.leveldb.make import rounds

WRITTEN = sorted(item for item in dict(itertools.chain(*rounds())).items() if item[1] is not None)


@pytest.fixture
def folder():
    pytest.importorskip("cramjam")
    return Path(shutil.copytree(Path(__file__).parent / "leveldb/mixed", "db"))


def test_the_newest_value_of_each_key_is_read_in_order(folder):
    database = open_database(folder)
    assert list(database.items()) == WRITTEN
    assert database.size == len(WRITTEN)


def test_reading_starts_anywhere_and_wraps(folder):
    database, twice = open_database(folder), WRITTEN * 2
    for position, (key, _) in enumerate(WRITTEN):
        assert database.read(key, 3) == (twice[position : position + 3], twice[position + 3][0])
    assert database.key_after(b"", 2 * len(WRITTEN) + 5) == WRITTEN[5][0]


def test_two_readers_change_nothing(folder):
    def state():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path().rglob("*")}

    before, first, second = state(), open_database(folder), open_database(folder)
    assert list(first.items()) == list(second.items())
    assert state() == before


def test_tables_may_have_their_old_extension(folder):
    for table in list(folder.glob("*.ldb")):
        table.rename(table.with_suffix(".sst"))
    assert list(open_database(folder).items()) == WRITTEN


def test_a_write_that_was_interrupted_is_left_out(folder):
    [log] = folder.glob("*.log")
    os.truncate(log, log.stat().st_size - 100)
    assert list(open_database(folder).items()) == [item for item in WRITTEN if item[0] != b"long"]


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.ldb", Path.unlink, r"table \d+ of the LevelDB db is missing"),
        ("*.ldb", lambda path: os.truncate(path, 100), "missing or cut short"),
        ("*.ldb", lambda path: path.write_bytes(b"\xff" * 900 + path.read_bytes()[900:]), r"\.ldb is damaged"),
        ("*.log", lambda path: path.write_bytes(b"\xff" * 900), r"\.log is damaged"),
        ("MANIFEST*", lambda path: os.truncate(path, 0), r"MANIFEST-\d+ is damaged"),
        ("MANIFEST*", Path.unlink, "cannot read db.MANIFEST"),
    ],
)
def test_damage_is_named(folder, pattern, damage, message):
    damage(min(folder.glob(pattern)))
    with pytest.raises(NetrunError, match=message):
        list(open_database(folder).items())


@pytest.mark.parametrize("pattern", ["*.ldb", "*.log", "MANIFEST*"])
def test_a_flipped_bit_never_gives_another_value(folder, pattern):
    random, refused = np.random.default_rng(0), 0
    for trial in range(20):
        path = min(Path(shutil.copytree(folder, f"copy{trial}")).glob(pattern))
        content = bytearray(path.read_bytes())
        content[random.integers(len(content))] ^= 1 << int(random.integers(8))
        path.write_bytes(content)
        try:
            assert list(open_database(path.parent).items()) == WRITTEN
        except NetrunError as error:
            refused += f"{path.name} is damaged" in str(error)
    assert refused >= 15


def test_snappy_needs_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with pytest.raises(NetrunError, match=r"pip install '\.\[leveldb\]'"):
        list(open_database(folder).items())
