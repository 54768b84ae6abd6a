"""Other names for netrun's modules: `netrun.io` for `netrun.pycaffe.io` and, on request, `caffe` for `netrun`.

Every name gives the one module object, so classes and settings are the same through each. `when_imported` lets
netrun add names to the modules of others.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PYCAFFE_MODULES = ("_caffe", "classifier", "coord_map", "detector", "draw", "io", "net_spec", "proto")


class _Importer:
    """Finds and loads the aliases under the names in `packages`."""

    def __init__(self) -> None:
        self.packages: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages or (real := _real_name(name)) == name:
            return None
        return importlib.util.find_spec(real) and importlib.util.spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a blank one. Given the real module, it would overwrite that module's `__spec__`."""

    def exec_module(self, blank: ModuleType) -> None:
        sys.modules[blank.__name__] = importlib.import_module(_real_name(blank.__name__))


_importer = _Importer()


def _real_name(name: str) -> str:
    inner = name.split(".")[1:]
    return ".".join(["netrun.pycaffe" if inner and inner[0] in PYCAFFE_MODULES else "netrun", *inner])


def serve(package: str) -> None:
    """Answer imports from `package`, ahead of anything on `sys.path`."""
    _importer.packages.add(package)
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)


def install() -> None:
    """Make `import caffe` give netrun, whatever other Caffe is on the path or already imported."""
    serve("caffe")
    netrun = importlib.import_module("netrun")
    if sys.modules.get("caffe") is not netrun:
        for name in [name for name in sys.modules if name.startswith("caffe.")]:
            del sys.modules[name]
        sys.modules["caffe"] = netrun


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with a top-level module: now, or once the script has imported it in its own time."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Waiter(name, action))


class _Waiter:
    """Has a module's own loader call the action when it is done."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action, self._busy = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._busy:
            return None
        spec: Any = self._alone(importlib.util.find_spec, name)  # this may be only a search, with no import to follow
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, execute: Callable[[Any], None], module: Any) -> None:
        self._alone(execute, module)  # cv2 imports its compiled part under its own name
        self._action(module)

    def _alone(self, function: Callable[[Any], Any], argument: Any) -> Any:
        self._busy = True
        try:
            return function(argument)
        finally:
            self._busy = False
