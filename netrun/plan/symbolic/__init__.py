"""Planning once for many sizes: ordinary code runs on symbols, and what it computes from them is written down."""

from netrun.plan.symbolic.shortcuts import Shortcuts, apart, by_example, later, live, room, step, varies

__all__ = ["Shortcuts", "apart", "by_example", "later", "live", "room", "step", "varies"]
