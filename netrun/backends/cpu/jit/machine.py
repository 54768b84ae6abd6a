"""What the kernels need to know of the processor."""

import math
import os
import platform

from llvmlite import binding
from numba import config

from netrun.errors import require

X86 = platform.machine().lower() in ("x86_64", "amd64")
LINE = 16  # floats in a cache line

AHEAD = 1024  # how many floats ahead a stream from memory is prefetched

# Floats in a vector register, and the microkernel's rows for tiles that are 1, 2... vectors wide.
# A tile's sums, one row of its right operand and one value of its left must fit in the vector registers,
# and a pointer to each row in the others.
_TILES = {"avx512": (16, (8, 8, 8, 6)), "avx2": (8, (8, 6)), "neon": (4, (12, 12, 8, 6))}

_native = "neon" if not X86 else "avx512" if binding.get_host_cpu_features().get("avx512f") else "avx2"
VECTORS = os.environ.get("NETRUN_VECTORS", _native)  # any choice runs anywhere: LLVM splits or joins the vectors
require(VECTORS in _TILES, f"NETRUN_VECTORS is {VECTORS!r}; it can be {', '.join(_TILES)}")
LANES, TILE_ROWS = _TILES[VECTORS]
PANEL = LANES * len(TILE_ROWS)  # columns in the widest tile
ROW_UNIT = math.lcm(*TILE_ROWS)  # a number of rows that every tile divides
LOADS_KEEP_UP = VECTORS != "neon"  # whether the processor loads as many vectors in a cycle as it multiplies
FREE_MASKS = VECTORS == "avx512"  # whether loading or storing part of a vector costs no more than all of it
# The instruction cannot be compiled where NUMBA_CPU_NAME or NUMBA_CPU_FEATURES leaves it out.
_features = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_BFLOAT16 = VECTORS == "avx512" and "+avx512bf16" in _features
