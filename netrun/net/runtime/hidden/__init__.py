"""Blobs that the passes do not store, and that are computed again if Python asks for them."""
