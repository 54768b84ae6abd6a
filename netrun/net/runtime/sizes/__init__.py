"""The programs that a segment has for the shapes that it meets."""
