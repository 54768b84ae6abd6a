"""Ops over the planes of images."""
