"""The `netrun` command: parses flags, calls the library, prints."""

import sys

from netrun.cli import compat_commands, data_commands  # noqa: F401 (each registers its commands)
from netrun.cli.commands import netrun
from netrun.errors import NetrunError


def main() -> None:
    try:
        netrun(prog_name="netrun")
    except NetrunError as error:
        sys.exit(f"netrun: error: {error}")
    except MemoryError:
        sys.exit("netrun: error: out of memory")
