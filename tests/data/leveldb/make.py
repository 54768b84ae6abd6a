"""Writes the database beside this file with LevelDB's own library (py-leveldb 0.201, which includes Snappy).

It ends with tables on several levels, a log with a record of several fragments, and overwritten and deleted keys.
"""

import random


def rounds():
    """Lists of (key, value); a value of None deletes."""
    choices = random.Random(0)
    for turn in range(5):
        writes = []
        for _ in range(120):
            number = int(choices.random() * 300)
            noise = bytes(int(choices.random() * 256) for _ in range(40))
            value = noise if number < 60 else b"%d in turn %d. " % (number, turn) * (number // 10)
            writes.append((b"key %d" % number, None if choices.random() < 0.2 else value))
        yield writes + [(b"long", bytes(range(256)) * 270)] * (turn == 4)


if __name__ == "__main__":
    import leveldb

    for turn, writes in enumerate(rounds()):
        database = leveldb.LevelDB("mixed", block_size=1024)  # opening turns the last log into a table
        for key, value in writes:
            database.Delete(key) if value is None else database.Put(key, value)
        if turn == 1:
            database.CompactRange()
        del database
