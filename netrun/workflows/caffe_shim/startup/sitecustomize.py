"""Python imports this as it starts, under `netrun python` and in the processes that a script starts."""

import contextlib
import importlib
import os
import sys

with contextlib.suppress(ImportError, SyntaxError):  # a script may start a Python without netrun, or too old for it
    importlib.import_module("netrun.workflows.caffe_shim.scripts").prepare_interpreter()

# Hand over to the sitecustomize that this one hides. Python is silent if there is none.
sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120 (that other Python may have no pathlib)
del sys.modules["sitecustomize"]
importlib.import_module("sitecustomize")
