"""How each op becomes launches of the kernels in ../kernels, or calls of cuDNN. Each module registers its own."""
