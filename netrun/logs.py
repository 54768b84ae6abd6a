"""The `netrun` logger. It writes to standard error in glog's format, which Caffe's log parsers expect."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime


class GlogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stamp = f"{record.levelname[0]}{datetime.fromtimestamp(record.created):%m%d %H:%M:%S.%f}"
        place = f"{record.process:5} {record.filename}:{record.lineno}"
        print(f"{stamp} {place}] {record.getMessage()}", file=sys.stderr, flush=True)


log = logging.getLogger("netrun")
log.addHandler(GlogHandler())
log.propagate = False
log.setLevel(
    {"1": logging.WARNING, "2": logging.ERROR, "3": logging.CRITICAL}.get(
        os.environ.get("GLOG_minloglevel", ""),  # noqa: SIM112 (glog's own spelling)
        logging.INFO,
    )
)

# A script that logs everything would otherwise get megabytes of Numba's notes on compiling netrun's kernels.
logging.getLogger("numba").setLevel(logging.getLogger("numba").level or logging.WARNING)


@contextmanager
def redirected(handler: logging.Handler) -> Iterator[None]:
    """Send the log to `handler` alone."""
    previous, log.handlers = log.handlers, [handler]
    try:
        yield
    finally:
        log.handlers = previous
