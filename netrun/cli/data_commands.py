"""The commands that make and read data sets, and rewrite old files."""
