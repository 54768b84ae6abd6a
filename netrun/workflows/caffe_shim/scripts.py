"""Runs Python so that `import caffe` gives netrun and `cv2` reads Caffe's models, for `netrun python`."""

import importlib
import os
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from netrun import alias, system
from netrun.workflows.caffe_shim import old_numpy

# How Python 3 reports what only Python 2 allows. The indented lines are those of the script.
_PYTHON_2 = re.compile(
    r"""
    ^SyntaxError:\ (Missing\ parentheses\ in\ call|leading\ zeros|multiple\ exception\ types|.*\ parameters\ cannot\ be)
    | ^\ +((.*:\ *)?print\ +[^(\s=]|raise\ [\w.]+\ *,|.*(<>|`|\b\d+L\b|\bur["'])) .*\n(.*\n)?SyntaxError
    | ^TabError
    | ^NameError:\ name\ '(xrange|unicode|unichr|basestring|long|raw_input|execfile)'
    | ^ModuleNotFoundError:\ No\ module\ named\ '(cPickle|c?StringIO|urllib2|urlparse|Queue|ConfigParser|__builtin__)'
    | ^AttributeError:\ .*\ no\ attribute\ '(iteritems|iterkeys|itervalues|has_key)'
    | ^TypeError:\ .*\ for\ >>:\ 'builtin_function_or_method'
    """,
    re.VERBOSE | re.MULTILINE,
)


def run_python(arguments: Sequence[str]) -> NoReturn:
    """Replace this process by Python. The processes that it starts in turn, such as workers, get netrun too."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    system.become([sys.executable, *arguments], environment)


def prepare_interpreter() -> None:
    alias.install()
    alias.when_imported("numpy", old_numpy.restore_names)  # the script may first want to set NumPy's threads
    alias.when_imported("cv2", lambda _: importlib.import_module("netrun.dnn"))
    sys.excepthook = _report


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    sys.__excepthook__(kind, error, trace)
    if _PYTHON_2.search("".join(traceback.format_exception_only(error))):
        path = error.filename if isinstance(error, SyntaxError) else traceback.extract_tb(trace)[-1].filename
        print(f"netrun: error: {path} is written for Python 2; convert it to Python 3 first", file=sys.stderr)
