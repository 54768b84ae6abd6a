"""Layers that users write."""

import importlib
from collections.abc import Callable
from typing import Any

from netrun import alias
from netrun.errors import DefinitionError, require, suggestion
from netrun.layer_types.base import ANY
from netrun.layer_types.host import Blobs, HostLayer


class BlobVec(list[Any]):
    """A layer's learned blobs."""

    new_blob: Callable[[], Any] | None = None

    def add_blob(self, *shape: int) -> None:
        require(self.new_blob, "blobs can be added only while a Python layer is set up")
        assert self.new_blob
        self.append(self.new_blob())
        self[-1].reshape(*shape)


class Layer:
    """The base class of Python layers, and what `net.layers` holds."""

    type = "Python"
    blobs: BlobVec
    phase: int
    param_str: str
    param_str_: str  # the name in older versions of Caffe

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Once, when the net is built."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Give the tops their shapes. It runs before every forward pass, which may reshape them again."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        raise DefinitionError(f"{self.__class__.__name__} has no forward method")

    def backward(self, top: Blobs, propagate_down: list[bool], bottom: Blobs) -> None:
        """Set the diffs of the bottoms that `propagate_down` marks, and add to those of `blobs`."""
        raise DefinitionError(f"{self.__class__.__name__} has no backward method")


class Python(HostLayer):
    """An instance of the class `layer`, a subclass of netrun.Layer, from `module` on the Python path."""

    bottoms = tops = (0, ANY)
    options = ("python_param",)

    def start(self, bottom: Blobs, top: Blobs, new_blob: Callable[[], Any]) -> None:
        self.instance = layer = self._find_class()()
        layer.param_str = layer.param_str_ = self.param.param_str
        layer.phase, self._blobs = self.context.phase, BlobVec()
        layer.blobs, self._blobs.new_blob = self._blobs, new_blob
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

    def learned(self) -> Blobs:
        self._blobs.new_blob = None
        return self._blobs

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        self.instance.reshape(bottom, top)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        self.instance.forward(bottom, top)

    def backward(self, top: Blobs, propagate_down: list[bool], bottom: Blobs) -> None:
        self.instance.backward(top, propagate_down, bottom)
