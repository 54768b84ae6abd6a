"""Randomness without state: every draw is a hash of the seed and of what the draw is for.

A resumed run, another backend or another split of the batch therefore draws the same numbers.
"""

import hashlib
import secrets
from typing import Any

# The 32-bit mixer's constants: Chris Wellons's "lowbias32" (public domain), and 2**32 / golden ratio.
MIX_FIRST, MIX_SECOND, GOLDEN = 0x7FEB352D, 0x846CA68B, 0x9E3779B9

_seed: int | None = None
_seeds_taken = 0


def set_random_seed(seed: int) -> None:
    """Make the nets and solvers built from now on repeatable. A solver's `random_seed` takes precedence."""
    global _seed, _seeds_taken
    _seed, _seeds_taken = int(seed), 0


def new_seed() -> int:
    global _seeds_taken
    _seeds_taken += 1
    return secrets.randbits(63) if _seed is None else derive(_seed, _seeds_taken)


def derive(*parts: int | str) -> int:
    """A 63-bit key that depends on all the parts."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()) >> 1


def draw(key: Any, counter: Any) -> Any:
    """Draw number `counter` of stream `key`. Both are uint32 arrays, on any device, and so is the result."""
    bits = key + counter * GOLDEN
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 16)
