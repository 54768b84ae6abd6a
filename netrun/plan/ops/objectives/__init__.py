"""Ops that compare a net's results with labels or targets."""
