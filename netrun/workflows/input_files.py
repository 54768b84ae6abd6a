"""Finds the files that a net reads, so that no command writes over one."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from netrun.data.hdf5 import files_on
from netrun.errors import NetrunError
from netrun.formats.datasets import lists
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.formats.files import resolve


def named_files(net: NetDefinition) -> Iterator[Path]:
    """Yields the sources and mean files of the layers of every phase and stage, and the HDF5 files in their lists."""
    for spec in net.message.layer:
        for field, options in spec.ListFields():
            for name in "source", "mean_file":
                with suppress(NetrunError):  # what is missing cannot be lost
                    if text := getattr(options, name, ""):
                        yield (path := resolve(text, net.path))
                        if field.name == "hdf5_data_param":
                            yield from _listed(path)


def _listed(path: Path) -> Iterator[Path]:
    for _, line in lists.read_lines(path):
        with suppress(NetrunError):
            yield from files_on(line, path)
