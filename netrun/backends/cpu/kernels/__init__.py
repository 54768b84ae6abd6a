"""The CPU's other kernels: a file for each family of ops."""
