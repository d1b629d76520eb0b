"""`mmaemu.quantize_blocks`: values and block scales in the MX and NVFP4 formats.

A block's scale is a step function of its largest magnitude, and magnitudes are ordered as their bits are. So scales
come from integer comparisons with a table, which every array library does alike, on the array's own device.
"""

from functools import lru_cache
from importlib import import_module
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from mmaemu.arithmetic.formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    FP64,
    UE4M3,
    Format,
    Values,
    dtype_name,
)
from mmaemu.arithmetic.rounding import round_to
from mmaemu.arrays import kind_of
from mmaemu.arrays.kind import Kind
from mmaemu.ops.arguments import describe, whole_number
from mmaemu.ops.quantize import quantize
from mmaemu.runtime.floatmode import ieee_defaults


class BlockFormat(NamedTuple):
    element: Format
    scale: Format = E8M0
    block: int = 32


class Blocks(NamedTuple):
    values: Any
    scales: Any


BLOCK_FORMATS = {
    "mxfp8": BlockFormat(E4M3),
    "mxfp8_e4m3": BlockFormat(E4M3),
    "mxfp8_e5m2": BlockFormat(E5M2),
    "mxfp6": BlockFormat(E2M3),
    "mxfp6_e2m3": BlockFormat(E2M3),
    "mxfp6_e3m2": BlockFormat(E3M2),
    "mxfp4": BlockFormat(E2M1),
    "nvfp4": BlockFormat(E2M1, UE4M3, 16),
}
_SOURCES = {fmt.dtype_name: fmt for fmt in (FP16, BF16, FP32, FP64)}
_NAMESPACES = {"NumPy": "numpy", "torch": "torch", "CuPy": "cupy", "JAX": "jax.numpy"}


def quantize_blocks(
    x: Any, block_format: str, axis: int = -1, *, scale_rounding: str | None = None, tensor_scale: Any = 1
) -> Blocks:
    """`x` as (values, scales), with one scale for each block along `axis`, and the same bits on every array kind.

    Blocks run along K: `axis=-1` for the `a` of `matmul`, and `axis=-2` for its `b`. The last block may be short.
    A block that holds NaN or Inf gets a NaN scale. Where the array library lacks a dtype, it holds raw uint8 codes.

    block_format    "mxfp8" (E4M3), "mxfp8_e5m2", "mxfp6" (E2M3), "mxfp6_e3m2", "mxfp4" or "nvfp4".
    scale_rounding  For MX: "floor", the default and the OCP rule, under which a block's largest value may saturate; or
                    "ceil", the least power of two under which none does. For NVFP4: "nearest", the default, or "ceil".
    tensor_scale    NVFP4's second level: x is about values * scales * tensor_scale.
    """
    if not isinstance(block_format, str) or block_format.lower() not in BLOCK_FORMATS:
        raise ValueError(f"unknown block format {block_format!r}; choose from {', '.join(BLOCK_FORMATS)}")
    target = BLOCK_FORMATS[block_format.lower()]
    roundings = ("floor" if target.scale is E8M0 else "nearest", "ceil")
    if scale_rounding is not None and not (isinstance(scale_rounding, str) and scale_rounding in roundings):
        raise ValueError(f"scale_rounding for {block_format} must be one of {roundings}; got {scale_rounding!r}")
    dtype, shape = describe(x, "x")
    source = _SOURCES.get(dtype_name(dtype))
    if source is None:
        raise TypeError(f"x has dtype {dtype_name(dtype)}; cast it to one of {', '.join(_SOURCES)}")
    axis = whole_number(axis, "axis")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"x has shape {tuple(shape)}, and so no axis {axis} to cut into blocks")
    kind = kind_of(x)
    rule = scale_rounding or roundings[0], _second_level(tensor_scale, target)
    tables = _tables(source, target, *rule, kind, kind.place(x))
    if kind.name == "NumPy":
        x = kind.to_codes(x).view(source.dtype)  # in this machine's byte order
    return _along_axis(x, axis % len(shape), source, target, tables, import_module(_NAMESPACES[kind.name]))


def _second_level(tensor_scale: Any, target: BlockFormat) -> float:
    shape = getattr(tensor_scale, "shape", None)
    number = tensor_scale.item() if isinstance(shape, tuple) and prod(shape) == 1 else tensor_scale
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"tensor_scale must be one number; got {tensor_scale!r}")
    if not 2.0**-100 <= number <= 2.0**100:
        raise ValueError(f"tensor_scale must lie between 2**-100 and 2**100; got {number}")
    if number != 1 and target.scale is E8M0:
        raise ValueError("only NVFP4 has a tensor_scale; leave it out for an MX format")
    return float(np.float32(number))


class _Tables(NamedTuple):
    steps: Any  # for each scale code from 1 up, the least magnitude that takes it
    scales: Any  # by code
    reciprocals: Any


def _along_axis(x: Any, axis: int, source: Format, target: BlockFormat, tables: _Tables, xp: Any) -> Blocks:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    leading = (slice(None),) * axis
    integers = getattr(xp, f"int{source.bits}")
    bits = x.view(integers)
    if padding := -length % target.block:  # repeating the last value changes no block's largest
        bits = xp.concatenate([bits, *[bits[*leading, -1:]] * padding], axis=axis)
    bits = bits.reshape(*before, (length + padding) // target.block, target.block, *after)
    largest = xp.amax(bits & (1 << source.bits - 1) - 1, axis=axis + 1)
    codes = xp.searchsorted(tables.steps.view(integers), largest.ravel(), side="right").reshape(largest.shape)
    values = quantize(bits.view(x.dtype), target.element, tables.reciprocals[codes][*leading, :, None])
    scales = tables.scales.view(xp.uint8)[codes].view(tables.scales.dtype)
    return Blocks(values.reshape(*before, length + padding, *after)[*leading, :length], scales)


@lru_cache(maxsize=256)
def _tables(source: Format, target: BlockFormat, rounding: str, tensor_scale: float, kind: Kind, place: Any) -> _Tables:
    codes = np.arange(1 << target.scale.bits, dtype=np.uint8)  # the last is NaN
    with ieee_defaults(), np.errstate(all="ignore"):
        scales = target.scale.decode(codes) * tensor_scale
        bounds = np.append(_least_magnitudes(scales[:-1], target.element, rounding), inf)
        nearest = round_to(bounds, source)
        steps = source.encode(nearest) + (nearest < bounds)
        reciprocals = FP32.encode(round_to(np.where(scales == 0, 0, 1 / scales), FP32))
    columns = (steps, source), (codes, target.scale), (reciprocals, FP32)
    return _Tables(*(kind.from_codes(column, fmt, place) for column, fmt in columns))


def _least_magnitudes(scales: Values, element: Format, rounding: str) -> Values:
    """For each scale but the first, the least magnitude that takes it. The products are exact in float64."""
    if rounding == "floor":
        return scales[1:] * 2.0**element.max_exponent
    if rounding == "ceil":
        return np.nextafter(scales[:-1] * element.largest, inf)
    ties = (scales[:-1] + scales[1:]) / 2 * element.largest
    return np.where(np.arange(1, len(scales)) % 2, np.nextafter(ties, inf), ties)
