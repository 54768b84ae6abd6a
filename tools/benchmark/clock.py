"""Times a worker's steps. Caffe's worker runs under Python 3.6, so this uses nothing newer."""

import statistics
import time

WARM_UP_STEPS, FEWEST_TIMINGS = 3, 5


def median_ms(steps, seconds, count=1):
    """`steps(n)` takes n steps, and `count` of them are timed together."""
    steps(WARM_UP_STEPS)
    times, stop = [], time.perf_counter() + seconds
    while len(times) < FEWEST_TIMINGS or time.perf_counter() < stop:
        start = time.perf_counter()
        steps(count)
        times.append((time.perf_counter() - start) / count)
    return 1000 * statistics.median(times)
