"""Runs any number of samples through a net, a batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.errors import require

Arrays = dict[str, NDArray[Any]]


def batches(given: Mapping[str, ArrayLike], batch_size: int) -> Iterator[Arrays]:
    """The arrays' samples, a batch at a time. The last batch is filled up with zeros, and there is always one."""
    arrays = {name: np.asarray(values) for name, values in given.items()}
    counts = {len(array) for array in arrays.values()}
    require(len(counts) == 1, "give arrays that have equally many samples")
    count = counts.pop()
    for start in range(0, count or 1, batch_size):
        batch = {name: x[start : start + batch_size] for name, x in arrays.items()}
        if (missing := start + batch_size - count) > 0:
            batch = {name: np.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1)) for name, x in batch.items()}
        yield batch


def in_batches(
    given: Mapping[str, ArrayLike], batch_size: int, run: Callable[[Arrays], tuple[Arrays, ...]]
) -> list[Arrays]:
    """Joins what `run` returns for each batch. The last is filled up with zeros, whose results are left out."""
    arrays = {name: np.asarray(values) for name, values in given.items()}
    count = max(map(len, arrays.values()), default=0)
    collected: dict[tuple[int, str], list[NDArray[Any]]] = defaultdict(list)
    for number, batch in enumerate(batches(arrays, batch_size)):
        size = count - number * batch_size
        results = run(batch)
        for group, outputs in enumerate(results):
            for name, output in outputs.items():
                collected[group, name].append(
                    np.array(output[:size] if output.shape[:1] == (batch_size,) else output, ndmin=1)
                )
    return [
        {name: np.concatenate(parts) for (at, name), parts in collected.items() if at == group}
        for group in range(len(results))
    ]
