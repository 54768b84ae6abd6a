"""Sums into rows that several values may share, with the same rounding in every run."""

from typing import Any

import numpy as np

from netrun.plan.graph import Array


def add_to_rows(xp: Any, target: Array, rows: Array, values: Array) -> None:
    """target[rows[i]] += values[i]. NumPy adds in the order of i, but CuPy in whatever order its threads arrive."""
    xp.add.at(target, *((rows, values) if xp is np else summed_by_row(xp, rows, values)))


def summed_by_row(xp: Any, rows: Array, values: Array) -> tuple[Array, Array]:
    """The rows in order, with the sum of each one's values in its first place and zeros in its others."""
    order = xp.argsort(rows, kind="stable")
    rows, sums = rows[order], values[order]
    column = rows.reshape(-1, *[1] * (values.ndim - 1))
    for power in range(len(rows).bit_length()):
        step = 1 << power
        sums[:-step] += xp.where(column[:-step] == column[step:], sums[step:], 0)
    sums[1:] = xp.where(column[1:] == column[:-1], 0, sums[1:])
    return rows, sums
