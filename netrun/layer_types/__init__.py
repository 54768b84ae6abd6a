"""One class per type of layer. Every module here is imported, which registers its types."""

import importlib
import pkgutil

from netrun.layer_types.base import Builder, Context, LayerType, make_layer

__all__ = ["Builder", "Context", "LayerType", "make_layer"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
