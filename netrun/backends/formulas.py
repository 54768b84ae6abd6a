"""The elementwise ops that a tuned backend runs with one kernel of two inputs and three constants."""

from enum import IntEnum
from typing import Any

from netrun.plan import ops
from netrun.plan.graph import Node

# A function's gradient, from dy and x, has the number after the function's own.
Formula = IntEnum(
    "Formula",
    """FILL SUM PRODUCT RELU RELU_GRADIENT SIGMOID SIGMOID_GRADIENT TANH TANH_GRADIENT THRESHOLD
    ABS ABS_GRADIENT CLIP CLIP_GRADIENT SOFTPLUS SOFTPLUS_GRADIENT ELU ELU_GRADIENT SWISH SWISH_GRADIENT
    EXP EXP_GRADIENT LOG LOG_GRADIENT POWER POWER_GRADIENT""",
    start=0,
)

FORMULAS: dict[Any, Formula] = {
    ops.Fill: Formula.FILL,
    ops.Sum: Formula.SUM,
    ops.Product: Formula.PRODUCT,
    ops.ReLU: Formula.RELU,
    ops.ReLUGradient: Formula.RELU_GRADIENT,
    ops.Sigmoid: Formula.SIGMOID,
    ops.SigmoidGradient: Formula.SIGMOID_GRADIENT,
    ops.TanH: Formula.TANH,
    ops.TanHGradient: Formula.TANH_GRADIENT,
    ops.Threshold: Formula.THRESHOLD,
    ops.Abs: Formula.ABS,
    ops.Clip: Formula.CLIP,
    ops.Softplus: Formula.SOFTPLUS,
    ops.ELU: Formula.ELU,
    ops.Swish: Formula.SWISH,
    ops.Exp: Formula.EXP,
    ops.Log: Formula.LOG,
    ops.Power: Formula.POWER,
}
KINDS = *FORMULAS, ops.FunctionGradient


def has_formula(node: Node) -> bool:
    return len(node.inputs) <= 2 and type(getattr(node.op, "function", node.op)) in FORMULAS


def formula_of(op: Any) -> tuple[int, float, float, float]:
    """The formula's number, and its constants: the op's attributes, in order."""
    function = getattr(op, "function", op)
    constants: list[Any] = [*op.coefficients] if isinstance(op, ops.Sum) else [*vars(function).values()]
    first, second, third, *_ = *constants, 0, 0, 0
    return FORMULAS[type(function)] + (function is not op), first, second, third
