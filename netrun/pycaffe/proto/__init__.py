"""Caffe's messages, where scripts look for them."""

from netrun.pycaffe.proto import caffe_pb2

__all__ = ["caffe_pb2"]
