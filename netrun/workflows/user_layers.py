"""Runs the Python files in which a user has written layer types, for `--layer-types`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from netrun.errors import FileError
from netrun.formats.files import PathLike, read_bytes


def load_layer_types(paths: Iterable[PathLike]) -> None:
    """Runs each file once, as a module that can import those beside it. Its subclasses of LayerType register."""
    for given in paths:
        path = Path(given).resolve()
        if any(getattr(module, "__dict__", {}).get("__file__") == str(path) for module in [*sys.modules.values()]):
            continue
        try:
            code = compile(read_bytes(given), str(path), "exec")
        except (SyntaxError, ValueError) as error:
            line = f":{error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
            raise FileError(f"{given}{line}: this is not Python: {error.args[0]}") from None
        sys.path.append(str(path.parent))
        module = ModuleType(f"netrun_layer_types_{len(sys.modules)}")  # its own name might hide a library's
        module.__file__, sys.modules[module.__name__] = str(path), module
        exec(code, vars(module))
