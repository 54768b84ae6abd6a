"""ONNX models as nets that Caffe 1.0 loads: nothing here writes a layer or a field that it lacks."""

from netrun.convert.from_onnx import arithmetic, shapes, windows
from netrun.convert.from_onnx.importer import Importer

__all__ = ["Importer", "arithmetic", "shapes", "windows"]  # the modules register their operators
