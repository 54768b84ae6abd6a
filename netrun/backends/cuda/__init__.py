"""The GPU backend: cuDNN for convolutions and matrix products, CuPy kernels for the rest, on channels-last data.

Only `driver` imports NVIDIA's libraries, and not until it is asked for them.
"""
