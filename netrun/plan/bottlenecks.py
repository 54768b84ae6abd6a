"""Takes a BatchNorm's statistics from the input of the 1 x 1 convolution before it, where that input is much narrower.

The variance of W a is the diagonal of W cov(a) W'. So the normalisation can be folded into the filters before they are
applied, in training too. The wide, unnormalised image is then never stored, which saves seven passes over it in a step,
for eight over the narrow one. That pays where memory bounds the convolution, as in ResNet's blocks on tensor cores.
"""

from collections.abc import Callable, Collection, Sequence

from netrun.plan import ops
from netrun.plan.graph import Node, Op, Value, read_counts
from netrun.plan.ops.covariance import Centred, CorrectedConvolution, NormalizedConvolution, NormalizedFilters, Sources

LEAST_WIDENING = 3
LEAST_INPUTS = 16  # channels; with fewer, a filter too often gives nearly no variance
LEAST_VALUES = 1 << 23  # in the output; a smaller one does not repay eight more launches


def fold_norms(nodes: Sequence[Node], pinned: Collection[Value], runs: Callable[[Node], bool]) -> list[Node]:
    """The forward pass with every such BatchNorm folded, if the backend `runs` its CorrectedConvolution."""
    readers = read_counts(nodes)
    places = {value: index for index, node in enumerate(nodes) for value in node.writes()}
    replaced: dict[Node, list[Node]] = {}
    for norm in nodes:
        if not (isinstance(norm.op, ops.ChannelAffine) and norm.op.own_moments and norm.inputs[0] in places):
            continue
        x, mean, _, scale, _ = norm.inputs
        convolution, moments = nodes[places[x]], nodes[places[mean]]
        private = readers[x] == 2 and x not in pinned and moments.inputs == (x,)
        if private and _suits(convolution) and places.get(scale, -1) < places[mean]:
            (narrow, weights, _), windows = convolution.inputs, vars(convolution.op)["windows"]
            turned, offset = Value((*weights.shape[1::-1], *windows.kernel)), Value(narrow.shape[1:2])
            if runs(Node(CorrectedConvolution(windows, 1), (x, turned, offset, narrow), (narrow.like(),))):
                *statistics, folded = _folded(convolution, moments, norm, turned)
                replaced |= {convolution: [], moments: statistics, norm: [folded]}
    return [new for node in nodes for new in replaced.get(node, [node])]


def _suits(node: Node) -> bool:
    if type(node.op) is not ops.Convolution or node.op.groups != 1:
        return False
    windows, (outputs, inputs, *_), size = node.op.windows, node.inputs[1].shape, node.output.size
    pointwise = windows.taps == 1 and set(windows.stride) == {1} and not any(windows.pad)
    return (
        pointwise
        and inputs >= LEAST_INPUTS
        and outputs >= LEAST_WIDENING * inputs
        and size >= max(LEAST_VALUES, outputs**2)
    )


def _folded(convolution: Node, moments: Node, norm: Node, transposed: Value) -> list[Node]:
    (x, weights, bias), (*_, variance, scale, shift) = convolution.inputs, norm.inputs
    (outputs, inputs, *ones), windows, eps = weights.shape, vars(convolution.op)["windows"], vars(norm.op)["eps"]
    own_moments, centred = (Value((inputs,)), Value((inputs,))), x.like()
    products, spread, filters = Value((inputs, inputs, *ones)), weights.like(), weights.like()
    sources = Sources(x, weights, scale, spread, variance, transposed)
    steps: list[tuple[Op, tuple[Value | None, ...], tuple[Value, ...]]] = [
        (ops.Moments(), (x,), own_moments),
        (Centred(), (x, own_moments[0]), (centred,)),
        (ops.ConvolutionWeightGradient(windows, 1), (centred, centred), (products,)),
        (ops.MatrixProduct(outputs, inputs, inputs), (weights, products, None), (spread,)),
        (
            NormalizedFilters(x.size // inputs, eps),
            (weights, spread, *own_moments, bias, scale),
            (filters, transposed, *moments.outputs),
        ),
        (NormalizedConvolution(windows, 1, eps, sources), (centred, filters, shift), (norm.output,)),
    ]
    return [Node(*step, convolution.layer) for step in steps]
