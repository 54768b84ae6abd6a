"""The sizes at which `tools/bench --lstm` times a training step, and its table."""

from collections.abc import Callable, Iterator
from typing import Any

# Steps, streams, units and words. With no words there is only the LSTM, under a Euclidean loss.
CASES = {
    "prototxts/lstm": (64, 16, 100, 10000),
    "its LSTM alone": (64, 16, 100, 0),
    "256 units alone": (32, 64, 256, 0),
    "650 units alone": (35, 20, 650, 0),
}
ENGINES = "netrun", "PyTorch"


def table(measure: Callable[[dict[str, Any]], dict[str, float]]) -> Iterator[list[str]]:
    """The rows of the results. `measure` runs the worker on a job."""
    yield ["Case", "Steps", "Streams", "Units", "netrun, ms", "PyTorch, ms", "Ratio"]
    for case, sizes in CASES.items():
        job = {"net": case, "sizes": sizes, "setup": "LSTM"}
        ours, theirs = (measure(job | {"engine": engine})["ms"] for engine in ENGINES)
        yield [case, *map(str, sizes[:3]), f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}"]
