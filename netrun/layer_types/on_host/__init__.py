"""Layers that run as Python on the host, and not as ops."""
