"""Pooling on the CPU, and the stencil kernel that depthwise convolution shares with it."""
