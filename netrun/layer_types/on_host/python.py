"""The Python layer, which runs a class that a user wrote for Caffe's Python interface."""

import enum
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

from netrun import alias
from netrun.errors import DefinitionError, require, suggestion
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.layer_types.base import LayerType, Opaque
from netrun.layer_types.on_host.host import Blobs, BlobVec, HostLayer
from netrun.layer_types.on_host.layer_state import copyable

__all__ = ["BlobVec", "Layer", "Phase", "Python"]

STAND_INS: dict[tuple[str, str], type[LayerType]] = {}  # by module and class, for where that module is absent


class Phase(enum.IntEnum):
    """A number, as Caffe gives a Python layer, that prints as its name, as Faster R-CNN's layers expect."""

    TRAIN = schema.TRAIN
    TEST = schema.TEST

    def __str__(self) -> str:
        return self.name

    def __format__(self, style: str) -> str:
        return format(self.value, style) if style else self.name


class Layer:
    """The base class of Python layers, and what `net.layers` holds."""

    type = "Python"
    blobs: BlobVec
    phase: int
    param_str: str
    param_str_: str  # the name in older versions of Caffe

    def __init__(self, definition: Any = None) -> None:
        """As in Caffe, a subclass's constructor may take the layer's LayerParameter."""

    def __getstate__(self) -> dict[str, Any]:
        return copyable(vars(self), type(self).__name__)

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Once, when the net is built."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Give the tops their shapes. It runs before every forward pass, which may reshape them again."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        raise DefinitionError(f"{self.__class__.__name__} has no forward method")

    def backward(self, top: Blobs, propagate_down: list[bool], bottom: Blobs) -> None:
        """Set the diffs of the bottoms that `propagate_down` marks, and add to those of `blobs`."""
        raise DefinitionError(f"{self.__class__.__name__} has no backward method")


class Python(HostLayer, Opaque):
    """An instance of the class `layer`, a subclass of netrun.Layer, from `module` on the Python path."""

    options = ("python_param",)
    runs_user_code = True
    kind: type[Layer] | None = None  # given in place of the names in the definition

    @classmethod
    def class_name(cls, definition: Message) -> str:
        return definition.python_param.layer

    @classmethod
    def class_for(cls, definition: Message) -> type[LayerType]:
        p = definition.python_param
        return cls if (p.module, p.layer) not in STAND_INS or _exists(p.module) else STAND_INS[p.module, p.layer]

    def start(self, bottom: Blobs, top: Blobs, new_blob: Callable[[], Any]) -> None:
        kind = self.kind = self.kind or self._find_class()
        self.instance = layer = kind(self.definition) if inspect.signature(kind).parameters else kind()
        layer.param_str = layer.param_str_ = self.param.param_str
        layer.phase = Phase(self.context.phase)
        layer.blobs = self._blobs = BlobVec((), new_blob)
        layer.setup(bottom, top)

    def _find_class(self) -> type[Layer]:
        name, wanted = self.param.module, self.param.layer
        require(name and wanted and not name.startswith("."), "python_param needs a module and a layer")
        alias.install()
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            hint = "; add its folder to PYTHONPATH" if error.name == name.partition(".")[0] else ""
            raise DefinitionError(f"cannot import {name!r}: {error}{hint}") from None
        except SyntaxError as error:
            raise DefinitionError(f"{error.filename}:{error.lineno}: {error.msg}; a layer must be Python 3") from None
        require(hasattr(module, wanted), f"the module {name!r} has no {wanted!r}{suggestion(wanted, dir(module))}")
        kind = getattr(module, wanted)
        require(
            isinstance(kind, type) and issubclass(kind, Layer), f"{name}.{wanted} is not a subclass of netrun.Layer"
        )
        return kind

    def progress(self) -> Layer:
        return self.instance

    def resume(self, progress: Layer) -> None:
        """The copied object becomes another name for the instance, so that references to it hold."""
        vars(self.instance).update(vars(progress), blobs=self._blobs)
        progress.__dict__ = vars(self.instance)

    def learned(self) -> BlobVec:
        return self._blobs

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self.instance.reshape(bottom, top)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.instance.forward(bottom, top)

    def backward(self, top: Blobs, propagate_down: list[bool], bottom: Blobs) -> None:
        self.instance.backward(top, propagate_down, bottom)


def _exists(module: str) -> bool:
    """Whether a package has this module. Nothing is imported."""
    name = module.partition(".")[0]
    if name in sys.modules:
        folders = getattr(sys.modules[name], "__path__", None)
    else:
        folders = getattr(importlib.util.find_spec(name), "submodule_search_locations", None)
    return module in sys.modules or bool(folders and importlib.machinery.PathFinder.find_spec(module, folders))
