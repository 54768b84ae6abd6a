"""ONNX models as nets that Caffe 1.0 loads: nothing here writes a layer or a field that it lacks, unless asked to."""

from netrun.convert.from_onnx import arithmetic, products, recurrent, reductions, resizing, shapes, windows
from netrun.convert.from_onnx.importer import Importer

# The modules register their rules.
__all__ = ["Importer", "arithmetic", "products", "recurrent", "reductions", "resizing", "shapes", "windows"]
