"""One class per type of layer. Every module here is imported, which registers its types."""

import importlib
import pkgutil

from netrun.layer_types.base import Builder, Context, LayerType, Role, describe_layer, make_layer, role_of, type_of

__all__ = ["Builder", "Context", "LayerType", "Role", "describe_layer", "make_layer", "role_of", "type_of"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
