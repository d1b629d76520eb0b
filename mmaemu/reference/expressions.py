"""Formulas on NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic import rounding
from mmaemu.arithmetic.expressions import F32, F64, Engine, Expr, Lane
from mmaemu.runtime.floatmode import ieee_defaults


def evaluate(formula: Callable[..., Any], *arrays: NDArray[Any]) -> Any:
    """The formula's result, or its tuple of results. Each array's dtype is the type of its Expr."""
    engine = _NumPy()
    with ieee_defaults(), np.errstate(all="ignore"):
        result = formula(*(Expr(engine, array.dtype, array) for array in map(np.asarray, arrays)))
    return np.asarray(result.raw) if isinstance(result, Expr) else tuple(np.asarray(each.raw) for each in result)


class _NumPy(Engine):
    def constant(self, number: np.generic) -> Any:
        return number

    def apply(self, operation: str, result: Lane, *operands: Expr) -> Any:
        arrays = [operand.raw for operand in operands]
        if operation == "fma":
            x, y, z = (array.astype(F64) for array in arrays)
            return rounding.sticky_sum(np.broadcast_arrays(x * y, z)).astype(F32)
        if operation == "convert":
            return arrays[0].astype(result)
        return arrays[0].view(result) if operation == "view" else getattr(np, operation)(*arrays)

    def look_up(self, table: tuple[int, ...], index: Expr) -> Any:
        return np.array(table, np.uint32)[index.raw]

    def rarely(self, condition: Expr, chosen: Callable[[], Expr], otherwise: Expr) -> Any:
        return np.where(condition.raw, chosen().raw, otherwise.raw) if condition.raw.any() else otherwise.raw
