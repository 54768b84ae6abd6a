"""The parts of Caffe's Python interface that are no core concept. `netrun.alias` gives them their short names."""
