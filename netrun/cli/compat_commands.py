"""The commands that stand in for Caffe itself."""
