"""Shares open LMDB environments: lmdb refuses to open a file twice in one process, and nets often read one twice."""

import os
import threading
import weakref
from collections import Counter
from pathlib import Path

import lmdb

Identity = tuple[int, int]  # device and inode

_open: dict[Identity, lmdb.Environment] = {}
_readers: Counter[Identity] = Counter()
# A loading thread may be closing a file while a new net opens it. The collector may re-enter.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class SharedEnvironment:
    """Keeps a data file open for reading while it lives."""

    def __init__(self, file: Path) -> None:
        status = file.stat()
        self._identity = status.st_dev, status.st_ino
        with _lock:
            _readers[self._identity] += 1
            weakref.finalize(self, _release, self._identity).atexit = False
            if self._identity not in _open:
                # Given the folder, lmdb would also claim lock.mdb's inode, which a later file may be given.
                _open[self._identity] = lmdb.open(str(file), subdir=False, readonly=True, lock=False)

    def get(self) -> lmdb.Environment:
        """It is closed when its last reader goes."""
        return _open[self._identity]


def _release(identity: Identity) -> None:
    with _lock:
        _readers[identity] -= 1
        if not _readers[identity]:
            del _readers[identity]
            if environment := _open.pop(identity, None):
                environment.close()
