"""What turns the kernels' Python into machine code: vector types, Numba's compiler and its cache."""
