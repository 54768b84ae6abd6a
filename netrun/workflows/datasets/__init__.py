"""The commands that make a data set, or work something out from one."""
