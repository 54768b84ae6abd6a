"""One class per type of layer. Every module here is imported, which registers its types."""

import importlib
import pkgutil

from netrun.layer_types.base import Builder, Context, LayerType, Role, describe_layer, make_layer, role_of, type_of
from netrun.layer_types.data.base import DataLayer
from netrun.layer_types.losses import Judge, Loss

__all__ = [
    "Builder",
    "Context",
    "DataLayer",
    "Judge",
    "LayerType",
    "Loss",
    "Role",
    "describe_layer",
    "make_layer",
    "role_of",
    "type_of",
]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
