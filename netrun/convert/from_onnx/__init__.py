"""ONNX models as nets that Caffe 1.0 loads: nothing here writes a layer or a field that it lacks, unless asked to."""

from netrun.convert.from_onnx import arithmetic, products, reductions, resizing, shapes, windows
from netrun.convert.from_onnx.importer import Importer

__all__ = ["Importer", "arithmetic", "products", "reductions", "resizing", "shapes", "windows"]  # they register rules
