"""The ops. Each class holds an op's attributes, its definition in array code, and its gradient rule."""

# ruff: noqa: F401
# mypy: implicit-reexport

from netrun.plan.ops.averages import AverageMoments, CenterLoss, CenterStep
from netrun.plan.ops.by_axes import InterleaveChannels, Linear, Rectify, Reduce, Repeat, RepeatPixels, Resize, Scale
from netrun.plan.ops.elementwise import (
    Dropout,
    Fill,
    Maximum,
    MaximumGradient,
    Product,
    ReLU,
    ReLUGradient,
    Sigmoid,
    SigmoidGradient,
    Sum,
    TanH,
    TanHGradient,
)
from netrun.plan.ops.functions import (
    ELU,
    Abs,
    Clip,
    Exp,
    FunctionGradient,
    InverseDeviation,
    Log,
    Power,
    Softplus,
    Swish,
    Threshold,
    UnaryFunction,
)
from netrun.plan.ops.indexing import Gather, GatherGradient, Tile, TileGradient, TopK, Unfold, UnfoldGradient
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
from netrun.plan.ops.objectives.ctc import BestPath, CTCLoss, TextAccuracy
from netrun.plan.ops.objectives.losses import (
    Contrastive,
    ContrastiveGradient,
    FocalLoss,
    FocalLossGradient,
    InfogainLoss,
    InfogainLossGradient,
    MultinomialLoss,
    MultinomialLossGradient,
    NegateLabelled,
    SigmoidCrossEntropy,
    SigmoidCrossEntropyGradient,
)
from netrun.plan.ops.objectives.margins import AngularMargin, AngularMarginGradient, OneHot, StoredUnitRows, UnitRows
from netrun.plan.ops.objectives.scores import Accuracy, Labelled, LogLoss, LogLossGradient, Softmax, SoftmaxGradient
from netrun.plan.ops.recurrent import LimitGradient, LSTMStep, LSTMStepGradient
from netrun.plan.ops.spatial.convolution import Convolution, ConvolutionInputGradient, ConvolutionWeightGradient
from netrun.plan.ops.spatial.images import PrepareImages
from netrun.plan.ops.spatial.pooling import (
    AveragePool,
    AveragePoolGradient,
    ExpectedPool,
    MaxPool,
    MaxPoolGradient,
    MaxPoolPositions,
    StochasticPool,
)
from netrun.plan.ops.spatial.regions import RegionBins, RegionMax, RegionMaxGradient, RegionMean, RegionMeanGradient
from netrun.plan.ops.spatial.resampling import Interpolate, Unpool, UnpoolGradient
from netrun.plan.ops.spatial.reversal import Reverse
from netrun.plan.ops.spatial.windows import RoundedUpWindows, Windows
from netrun.plan.ops.transposition import Transpose
from netrun.plan.ops.update import Rule, SumOfSquares, Update
