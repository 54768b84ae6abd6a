"""Ranks on one host. Messages pass through rank 0 on multiprocessing's connections, and arrays through shared memory.

Neither has a name in the file system once the ranks have met, so a job that is killed leaves nothing behind.
"""

import pickle
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from netrun import system
from netrun.parallel.team import Item, RankLostError, Team

WINDOW = 1 << 22  # bytes that each rank shares at a time


def new_uid() -> str:
    """What the ranks of one job find and recognise each other by."""
    return f"{secrets.token_hex(8)}-{secrets.token_hex(16)}"


class LocalTeam(Team):
    def __init__(self, uid: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        name, _, secret = uid.partition("-")
        address, length = system.local_address(f"netrun-{name}"), (size + 1) * WINDOW
        with _talking():
            if rank:
                self._links = [_connect(address, secret.encode())]
                self._links[0].send(rank)
                self._memory = system.shared_memory(length, self._links[0])
            else:
                with Listener(address, backlog=size, authkey=secret.encode()) as listener:
                    self._links = sorted((listener.accept() for _ in range(1, size)), key=lambda link: link.recv())
                self._memory = system.share_memory(length, self._links)

    def gather(self, item: Item) -> list[Item]:
        with _talking():
            if self.rank:
                self._links[0].send_bytes(pickle.dumps(item))
                return pickle.loads(self._links[0].recv_bytes())
            items = [item, *(pickle.loads(link.recv_bytes()) for link in self._links)]
            message = pickle.dumps(items)
            for link in self._links:
                link.send_bytes(message)
            return items

    def add(self, array: Any, weight: float) -> None:
        """For each window, a rank shows its values, sums one stretch of everyone's, and takes all the sums."""
        import numpy as np

        shared = np.frombuffer(self._memory, array.dtype).reshape(self.size + 1, -1)
        for start in range(0, array.size, shared.shape[1]):
            piece = array[start : start + shared.shape[1]]
            own = slice(piece.size * self.rank // self.size, piece.size * (self.rank + 1) // self.size)
            with np.errstate(all="ignore"):
                np.multiply(piece, weight, out=shared[self.rank, : piece.size])
                self.gather(None)
                shared[:-1, own].sum(0, out=shared[-1, own])
            self.gather(None)
            piece[...] = shared[-1, : piece.size]


def _connect(address: str, secret: bytes) -> Connection:
    while True:
        try:
            return Client(address, authkey=secret)
        except (ConnectionRefusedError, FileNotFoundError):  # rank 0 is not listening yet
            time.sleep(0.01)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RankLostError("another rank has ended") from None
