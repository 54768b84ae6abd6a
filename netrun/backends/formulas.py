"""The elementwise ops that a tuned backend runs with one kernel of two inputs and two constants."""

from enum import IntEnum
from typing import Any

from netrun.plan import ops


class Formula(IntEnum):
    FILL = 0
    SUM = 1
    PRODUCT = 2
    RELU = 3
    RELU_GRADIENT = 4
    SIGMOID = 5
    SIGMOID_GRADIENT = 6
    TANH = 7
    TANH_GRADIENT = 8


# Each op's formula, and the attribute that holds its constants.
FORMULAS: dict[Any, tuple[Formula, str]] = {
    ops.Fill: (Formula.FILL, "value"),
    ops.Sum: (Formula.SUM, "coefficients"),
    ops.Product: (Formula.PRODUCT, ""),
    ops.ReLU: (Formula.RELU, "slope"),
    ops.ReLUGradient: (Formula.RELU_GRADIENT, "slope"),
    ops.Sigmoid: (Formula.SIGMOID, ""),
    ops.SigmoidGradient: (Formula.SIGMOID_GRADIENT, ""),
    ops.TanH: (Formula.TANH, ""),
    ops.TanHGradient: (Formula.TANH_GRADIENT, ""),
}


def formula_of(op: Any) -> tuple[int, float, float]:
    """The formula's number and its constants."""
    formula, attribute = FORMULAS[type(op)]
    constants = getattr(op, attribute, ())
    first, second, *_ = (*constants, 0, 0) if isinstance(constants, tuple) else (constants, 0)
    return int(formula), first, second
