"""One training step on several ranks, beside one rank and PyTorch's DistributedDataParallel.

A rank has one core, or one GPU, and the net's usual batch. "Scaling" is the ranks' samples per second over one rank's.
"""

import sys
from collections.abc import Sequence

from benchmark.jobs import Job, Rows, measure
from benchmark.training import with_net

from netrun.backends.cuda import driver


def run(nets: Sequence[str], job: Job) -> Rows:
    size = job["threads"] if job["gpu"] is None else driver.gpu_count()
    setups = ["eager", "channels-last", *["compile, channels-last"] * job["compiled"]] * job["torch"]
    rows = [["Net", "Batch", "1 rank, ms", f"{size} ranks, ms", "Scaling"]]
    rows[0] += [f"PyTorch, {size} ranks, ms", "Ratio"] * bool(setups)

    def time(engine: str, ranks: int, setup: str) -> float:
        case = job | {"engine": engine, "ranks": ranks, "setup": setup, "threads": 1}
        return measure(sys.executable, case, "workers_worker.py")["ms"]

    for net in nets or ["googlenet"]:
        job = with_net(job, net)
        alone, together = (time("netrun", ranks, f"{ranks} of {size}") for ranks in (1, size))
        rows.append([net, str(job["shape"][0]), f"{alone:.4g}", f"{together:.4g}", f"{size * alone / together:.2f}"])
        if setups:
            best, setup = min((time("PyTorch", size, setup), setup) for setup in setups)
            rows[-1] += [f"{best:.4g} ({setup})", f"{best / together:.2f}"]
    return rows
