"""One class per type of layer. Importing a module registers its types."""

from netrun.layer_types import activations, combining, convolution, inputs, linear, losses, normalization, pooling  # noqa: F401
from netrun.layer_types.base import Builder, Context, LayerType, make_layer

__all__ = ["Builder", "Context", "LayerType", "make_layer"]
