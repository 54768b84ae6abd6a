"""Record sources, cropping and prefetching."""
