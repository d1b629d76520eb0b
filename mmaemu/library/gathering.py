"""Conversions that `mm` applies to its operands, on any kind of array."""

from functools import partial
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import TF32
from mmaemu.arrays.deferred import any_lazy
from mmaemu.library.walks import ZERO, Positions
from mmaemu.ops.conversions import Conversion
from mmaemu.ops.quantize import Nearest, cast
from mmaemu.plans.matmul import Operands


def prepared(role: str, k: int, positions: Positions | None, rounding: Nearest | None) -> Conversion:
    """Operand a or b: its values at `positions` along K, or its first `k`; and those rounded to tf32."""

    def convert(operands: Operands[Any]) -> Any:
        x = operands.a if role == "a" else operands.b.swapaxes(-1, -2)
        x = x[..., :k] if positions is None else _gathered(x, positions)
        x = x if rounding is None else _rounded(x, rounding)
        return x if role == "a" else x.swapaxes(-1, -2)

    return convert


def bias_in_float32(operands: Operands[Any]) -> Any:
    bias: Any = operands.bias
    return bias.float() if hasattr(bias, "float") else bias.astype(np.float32)


def _gathered(x: Any, positions: Positions) -> Any:
    if any_lazy([x]):
        whole = x.rechunk({x.ndim - 1: -1})
        gather = partial(_gathered, positions=positions)
        return whole.map_blocks(gather, chunks=(*whole.chunks[:-1], (len(positions),)), meta=x._meta)
    picked, zeros = x[..., np.maximum(positions, 0)], np.flatnonzero(positions == ZERO)
    if hasattr(picked, "at"):  # JAX's arrays cannot be written to
        return picked.at[..., zeros].set(0)
    picked[..., zeros] = 0
    return picked


def _rounded(x: Any, rounding: Nearest) -> Any:
    return x.map_blocks(_rounded, rounding, meta=x._meta) if any_lazy([x]) else cast(x, TF32, rounding)
