"""The small steps of a BatchNorm that is folded into a 1 x 1 convolution in training; see plan/bottlenecks.py."""

from netrun.backends.cuda.binding import BLOCK, Calls, CudaBinder, lanes, tuned
from netrun.backends.cuda.lowering.channels import stored_arguments, take_update
from netrun.plan.ops.covariance import LEAST_VARIANCE, Centred, NormalizedFilters, NormalizedFiltersGradient


@tuned(Centred, epilogue=False)
def centre(op: Centred, binder: CudaBinder) -> Calls:
    value, [y] = binder.node.output, binder.outputs
    width = lanes(y, value.shape[1])
    yield binder.launch(
        "covariance.centre", value.size // width, *binder.inputs, value.shape[1] // width, y, width=width
    )


@tuned(NormalizedFilters, epilogue=False)
def fold_filters(op: NormalizedFilters, binder: CudaBinder) -> Calls:
    outputs, inputs = binder.node.output.shape[:2]
    stored = stored_arguments(binder, take_update(binder))
    settings = inputs, op.pixels, op.eps, LEAST_VARIANCE
    yield binder.launch("covariance.fold_filters", outputs * BLOCK, *binder.inputs, *settings, *binder.outputs, *stored)


@tuned(NormalizedFiltersGradient, epilogue=False)
def fold_filters_gradient(op: NormalizedFiltersGradient, binder: CudaBinder) -> Calls:
    outputs, inputs = binder.node.output.shape[:2]
    arguments = *binder.inputs, inputs, op.pixels, op.eps, *binder.outputs
    yield binder.launch("covariance.fold_filters_gradient", outputs * BLOCK, *arguments)
