"""Reports on the GPUs, and checks that they compute what the reference backend does."""
