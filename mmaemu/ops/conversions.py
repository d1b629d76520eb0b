"""Bringing arrays from the forms that callers hold into those that a plan reads.

A conversion is chosen while planning, so the usual call has none. Each is a few operations of the array's own library,
which run on its device and wait for nothing.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arrays import kind_of
from mmaemu.arrays.deferred import example_of
from mmaemu.arrays.kind import Kind
from mmaemu.plans.matmul import Operands, Shape
from mmaemu.runtime.floatmode import ieee_defaults

Conversion = Callable[[Operands[Any]], Any]
Conversions = dict[str, Conversion]  # by the name of the operand that each gives

TILE_LINES, TILE_BLOCKS = 128, 4


def converted(operands: Operands[Any], conversions: Conversions) -> Operands[Any]:
    return operands._replace(**{role: convert(operands) for role, convert in conversions.items()})


def dropped(operands: Operands[Any]) -> None:
    return None


def reshaped(role: str, shape: Shape) -> Conversion:
    return lambda operands: getattr(operands, role).reshape(shape)


def as_float(number: Any, role: str) -> float:
    if type(number) is float:
        return number
    try:
        with ieee_defaults():
            return float(number)
    except OverflowError:
        raise ValueError(f"{role} is too large for a float; pass a float32 scale") from None


def from_number(role: str) -> Conversion:
    def convert(operands: Operands[Any]) -> Any:
        number = as_float(getattr(operands, role), role)
        like = example_of(operands.a)
        kind = kind_of(like)
        return _constant(number.hex(), kind, kind.place(like))

    return convert


@lru_cache(maxsize=4096)
def _constant(hexadecimal: str, kind: Kind, place: Any) -> Any:
    """Kept, so that a repeated number costs no copy to the device. As text, the key tells -0 from +0."""
    with ieee_defaults(), np.errstate(over="ignore"):
        return kind.from_codes(np.array([float.fromhex(hexadecimal)], np.float32).view(np.uint32), FP32, place)


def unpacked_fp4(role: str, k_axis: int) -> Conversion:
    """One uint8 code a value, from a torch tensor whose bytes hold neighbours along K, the first in the low half."""

    def convert(operands: Operands[Any]) -> Any:
        torch = sys.modules["torch"]
        pairs = getattr(operands, role).view(torch.uint8).swapaxes(k_axis, -1)
        return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2).swapaxes(k_axis, -1)

    return convert


def swizzled_size(lines: int, blocks: int) -> int:
    return ceil_div(lines, TILE_LINES) * TILE_LINES * ceil_div(blocks, TILE_BLOCKS) * TILE_BLOCKS


def unswizzled(role: str, lines: int, blocks: int, k_axis: int) -> Conversion:
    """A matrix of block scales, from cuBLAS's padded tiles of 128 by 4, each held as [line % 32, line // 32, block]."""
    down, across = ceil_div(lines, TILE_LINES), ceil_div(blocks, TILE_BLOCKS)

    def convert(operands: Operands[Any]) -> Any:
        tiles = getattr(operands, role).reshape(down, across, 32, TILE_LINES // 32, TILE_BLOCKS).swapaxes(1, 3)
        return tiles.reshape(down * TILE_LINES, across * TILE_BLOCKS)[:lines, :blocks].swapaxes(k_axis, -1)

    return convert
