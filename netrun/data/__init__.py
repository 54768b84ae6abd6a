"""Record sources, their order, cropping and prefetching."""
