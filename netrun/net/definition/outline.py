"""The former names of NetGraph and GraphLayer, until their last users have switched."""

from typing import Any

from netrun.net.definition.graph import GraphLayer, NetGraph
from netrun.net.definition.wiring import NetChoice

Outlined = GraphLayer


class Outline(NetGraph):
    def __init__(self, *choice: Any, input_shapes: Any = None) -> None:
        vars(self).update(vars(NetGraph.of(NetChoice(*choice[:4]), *choice[4:] or [input_shapes])))
