"""Convolution on the CPU: a file for each method."""
