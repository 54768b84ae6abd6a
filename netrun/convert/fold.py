"""Folds BatchNorm, Scale and Bias layers into the layer before them."""

import copy
from collections import Counter
from typing import NamedTuple

import numpy as np

from netrun.convert.model import Affine, LayerStep, Model, Top
from netrun.formats import schema
from netrun.formats.schema import Message
from netrun.formats.weights.blobs import Floats, StoredArray
from netrun.formats.weights.named_arrays import Weights
from netrun.plan import ops

Origins = dict[Top, Top]  # the source's top that each of a folded net's equals


class Folded(NamedTuple):
    net: Message
    weights: Weights
    origins: Origins


def fold(model: Model, runs: bool = True) -> Folded:
    """The net and its weights, apart, and with the `runs` of those layers folded.

    A run that follows no Convolution, Deconvolution or InnerProduct becomes one Scale.
    """
    steps, taken = model.steps(model.inputs), set[int]()
    users = Counter(spec.name for wired in model.layers for spec in wired.layer.definition.param if spec.name)
    net, weights, origins = schema.NetParameter(name=model.name or None), {}, Origins()
    for index, step in enumerate(steps):
        if index in taken:
            continue
        spec, arrays, last = copy.deepcopy(step.layer.definition), [w.values for w in step.weights], index
        own = step.affine() if runs else None
        chain = [own] if own else []
        if (own or (runs and _is_linear(step))) and all(users[param.name] < 2 for param in spec.param):
            while (reader := model.sole_reader(last)) and (affine := steps[reader].affine()):
                chain.append(affine)
                taken.add(last := reader)
        if last != index or (own and own.mean):
            factor, shift = _combined(chain)
            spec.top[:] = model.layers[last].tops
            if own:
                spec = schema.LayerParameter(name=spec.name, type="Scale", bottom=spec.bottom, top=spec.top)
                spec.scale_param.bias_term, arrays = True, [factor, shift]
            else:
                getattr(spec, step.layer.options[0]).bias_term = True
                arrays = [_scaled(step, factor), shift + (arrays[1] * factor if arrays[1:] else 0)]
        origins.update(((len(net.layer), slot), (last, slot)) for slot in range(len(spec.top)))
        spec.ClearField("blobs")
        net.layer.append(spec)
        if arrays:
            weights[spec.name] = [StoredArray(np.asarray(array, np.float32), False) for array in arrays]
    return Folded(net, weights, origins)


def _is_linear(step: LayerStep) -> bool:
    """Whether it is one product with its first blob, with the outputs along axis 1."""
    product = step.nodes[0].op if step.nodes and len(step.tops) == 1 else None
    if isinstance(product, ops.Linear):
        return product.axis == 1
    return isinstance(product, ops.Convolution | ops.ConvolutionInputGradient)


def _combined(chain: list[Affine]) -> tuple[Floats, Floats]:
    """The factor and the shift that do what the chain does, in float64."""
    size = next(weight.values.size for weight in chain[0][:4] if weight)
    factor, shift = np.ones(size), np.zeros(size)
    for mean, variance, scale, bias, eps in chain:
        gain = np.asarray(scale.values if scale else 1, np.float64)
        if mean and variance:
            gain, shift = gain / np.sqrt(variance.values.astype(np.float64) + eps), shift - mean.values
        factor, shift = factor * gain, shift * gain + (bias.values if bias else 0)
    return factor, shift


def _scaled(step: LayerStep, factor: Floats) -> Floats:
    """The layer's first blob, with each output's weights multiplied."""
    grouped: Floats
    values, op = step.weights[0].values, step.nodes[0].op
    if isinstance(op, ops.ConvolutionInputGradient):  # groups x inputs x outputs x taps
        grouped, factor = (
            values.reshape(op.groups, -1, values.shape[1], op.windows.taps),
            factor.reshape(op.groups, 1, -1, 1),
        )
    elif isinstance(op, ops.Linear) and op.transposed:
        grouped = values
    else:
        grouped, factor = values.reshape(len(values), -1), factor[:, None]
    return (grouped * factor.astype(np.float32)).reshape(values.shape)
