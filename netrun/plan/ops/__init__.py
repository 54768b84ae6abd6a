"""The ops. Each class holds an op's attributes, its definition in array code, and its gradient rule."""

from netrun.plan.ops.convolution import Convolution, ConvolutionInputGradient, ConvolutionWeightGradient
from netrun.plan.ops.elementwise import (
    Dropout,
    Fill,
    Maximum,
    MaximumGradient,
    Power,
    PowerGradient,
    Product,
    ReLU,
    ReLUGradient,
    Sigmoid,
    SigmoidGradient,
    Sum,
    TanH,
    TanHGradient,
)
from netrun.plan.ops.images import PrepareImages
from netrun.plan.ops.linear import BroadcastScale, MatrixProduct, ProductSum
from netrun.plan.ops.movement import Concat, Copy, Reorder, Slice, StopGradient
from netrun.plan.ops.normalization import (
    LRN,
    ChannelAffine,
    ChannelAffineGradient,
    ChannelSums,
    LRNGradient,
    Moments,
    StoredMoments,
    UpdateMoments,
)
from netrun.plan.ops.pooling import AveragePool, AveragePoolGradient, MaxPool, MaxPoolGradient, MaxPoolPositions
from netrun.plan.ops.scores import Accuracy, Labelled, LogLoss, LogLossGradient, Softmax, SoftmaxGradient
from netrun.plan.ops.update import MomentumUpdate, SumOfSquares
from netrun.plan.ops.windows import Windows

__all__ = [
    "LRN",
    "Accuracy",
    "AveragePool",
    "AveragePoolGradient",
    "BroadcastScale",
    "ChannelAffine",
    "ChannelAffineGradient",
    "ChannelSums",
    "Concat",
    "Convolution",
    "ConvolutionInputGradient",
    "ConvolutionWeightGradient",
    "Copy",
    "Dropout",
    "Fill",
    "LRNGradient",
    "Labelled",
    "LogLoss",
    "LogLossGradient",
    "MatrixProduct",
    "MaxPool",
    "MaxPoolGradient",
    "MaxPoolPositions",
    "Maximum",
    "MaximumGradient",
    "Moments",
    "MomentumUpdate",
    "Power",
    "PowerGradient",
    "PrepareImages",
    "Product",
    "ProductSum",
    "ReLU",
    "ReLUGradient",
    "Reorder",
    "Sigmoid",
    "SigmoidGradient",
    "Slice",
    "Softmax",
    "SoftmaxGradient",
    "StopGradient",
    "StoredMoments",
    "Sum",
    "SumOfSquares",
    "TanH",
    "TanHGradient",
    "UpdateMoments",
    "Windows",
]
