"""Pictures of what a trained net's filters look like, what excites them, and where it looks."""

from netrun.workflows.visualize.activations import Subject
from netrun.workflows.visualize.filters import draw_filters
from netrun.workflows.visualize.heat_maps import draw_heat_maps
from netrun.workflows.visualize.patches import draw_patches

__all__ = ["Subject", "draw_filters", "draw_heat_maps", "draw_patches"]
