"""The part of OpenCV 4's `cv2.dnn` that reads and runs Caffe's models, with its names, shapes and numbers.

Importing this also gives those names to a `cv2` that lacks them, now or when it is imported.
"""

from netrun import alias
from netrun.dnn import supply
from netrun.dnn.custom_layers import registerLayer, unregisterLayer
from netrun.dnn.layers import Layer
from netrun.dnn.models import ClassificationModel, DetectionModel, KeypointsModel, Model, SegmentationModel
from netrun.dnn.net import (
    DNN_BACKEND_CUDA,
    DNN_BACKEND_DEFAULT,
    DNN_BACKEND_OPENCV,
    DNN_TARGET_CPU,
    DNN_TARGET_CUDA,
    DNN_TARGET_CUDA_FP16,
    Net,
)
from netrun.dnn.reading import readNet, readNetFromCaffe

__all__ = [
    "DNN_BACKEND_CUDA",
    "DNN_BACKEND_DEFAULT",
    "DNN_BACKEND_OPENCV",
    "DNN_TARGET_CPU",
    "DNN_TARGET_CUDA",
    "DNN_TARGET_CUDA_FP16",
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "Layer",
    "Model",
    "Net",
    "SegmentationModel",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "unregisterLayer",
]

alias.when_imported("cv2", supply.complete)
