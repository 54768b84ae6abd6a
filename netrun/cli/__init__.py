"""The `netrun` command: parses flags, calls the library, prints."""

import importlib
import pkgutil
import sys

from netrun import system
from netrun.cli import commands
from netrun.cli.group import netrun
from netrun.errors import NetrunError

for _module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    importlib.import_module(_module.name)


def main() -> None:
    system.write_utf8()
    try:
        # Windows' shells leave *.jpg to the program, and a script expects its arguments as they were typed.
        netrun(prog_name="netrun", windows_expand_args=sys.argv[1:2] != ["python"])
    except NetrunError as error:
        sys.exit(f"netrun: error: {error}")
    except MemoryError:
        sys.exit("netrun: error: out of memory")
