"""The small functions of Caffe's Python interface: its log, and the list of layer types."""

import logging

from netrun import logs
from netrun.layer_types import LayerType


def layer_type_list() -> list[str]:
    return sorted(LayerType.types)


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Log only from glog's `level` up: 0 for everything, 1 for warnings, 2 for errors. It goes to standard error."""
    if level is not None:
        logs.log.setLevel(logging.INFO + 10 * level)


def log(text: str) -> None:
    logs.log.info("%s", text)
