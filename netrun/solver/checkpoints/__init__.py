"""Snapshots: their files, what goes into them, and which run they belong to."""
