"""An LSTM's training step, beside PyTorch's."""

import sys
from collections.abc import Sequence

from benchmark.jobs import Job, Rows, measure

# Steps, streams, units and words. With no words there is only the LSTM, under a Euclidean loss.
CASES = {
    "prototxts/lstm": (64, 16, 100, 10000),
    "its LSTM alone": (64, 16, 100, 0),
    "256 units alone": (32, 64, 256, 0),
    "650 units alone": (35, 20, 650, 0),
}
ENGINES = "netrun", "PyTorch"


def run(nets: Sequence[str], job: Job) -> Rows:
    rows = [["Case", "Steps", "Streams", "Units", "netrun, ms", "PyTorch, ms", "Ratio"]]
    for case, sizes in CASES.items():
        jobs = (job | {"net": case, "sizes": sizes, "engine": engine} for engine in ENGINES)
        ours, theirs = (measure(sys.executable, each, "lstm_worker.py")["ms"] for each in jobs)
        rows.append([case, *map(str, sizes[:3]), f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}"])
    return rows
