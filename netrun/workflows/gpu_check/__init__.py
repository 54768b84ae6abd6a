"""`netrun device_query`, and the trials of the GPU's self-check."""
