"""`mmaemu.quantize_blocks`: values and block scales in the MX and NVFP4 formats.

Magnitudes are ordered as their bits are. So scales come from integer comparisons with a table, which every array
library does alike, on the array's own device. The array is worked on a slab at a time, which bounds the memory.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib import import_module
from itertools import product
from math import prod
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
    dtype_name,
)
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.rounding import round_to
from mmaemu.arrays import kind_of
from mmaemu.arrays.kind import DeviceKind, Kind
from mmaemu.arrays.numpy_kind import KIND as NUMPY
from mmaemu.ops.arguments import describe, whole_number
from mmaemu.ops.block_scales import NVFP4_RANGE, RECIPES, BlockFormat, ScaleRule, amax_behind, steps_of
from mmaemu.ops.quantize import cast, new_codes, quantize, stored_codes
from mmaemu.ops.tracing import traceable
from mmaemu.runtime.floatmode import ieee_defaults

Index = tuple[slice, ...]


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
HOST_SLAB, DEVICE_SLAB = 1 << 19, 1 << 24  # values
_SOURCES = {fmt.dtype_name: fmt for fmt in (FP16, BF16, FP32, FP64)}
_NAMESPACES = {"NumPy": "numpy", "torch": "torch", "CuPy": "cupy", "JAX": "jax.numpy"}


@traceable
def quantize_blocks(
    x: Any,
    block_format: str,
    axis: int = -1,
    *,
    scale_rounding: str | None = None,
    tensor_scale: Any = None,
    amax: Any = None,
    recipe: str | None = None,
) -> Blocks:
    """`x` as (values, scales), with one scale for each block along `axis`, and the same bits on every array kind.

    Blocks run along K: `axis=-1` for the `a` of `matmul`, and `axis=-2` for its `b`. The last block may be short.
    A block that holds NaN or Inf gets a NaN scale. Where the array library lacks a dtype, it holds raw uint8 codes.

    block_format    "mxfp8" (E4M3), "mxfp8_e5m2", "mxfp6" (E2M3), "mxfp6_e3m2", "mxfp4" or "nvfp4".
    scale_rounding  For MX: "floor", the default and the OCP rule, under which a block's largest value may saturate; or
                    "ceil", the least power of two under which none does. For NVFP4: "nearest", the default, or "ceil".
    tensor_scale    NVFP4's second level, by default 1: x is about values * scales * tensor_scale.
    amax            The second level as Transformer Engine holds it: the tensor's largest magnitude. It stands for
                    `tensor_scale=amax / 2688`.
    recipe          Whose NVFP4 quantiser to match: "te", the default, for Transformer Engine's, or "torchao".
    """
    if not isinstance(block_format, str) or block_format.lower() not in BLOCK_FORMATS:
        raise ValueError(f"unknown block format {block_format!r}; choose from {', '.join(BLOCK_FORMATS)}")
    target = BLOCK_FORMATS[block_format.lower()]
    dtype, shape = describe(x, "x")
    source = _SOURCES.get(dtype_name(dtype))
    if source is None:
        raise TypeError(f"x has dtype {dtype_name(dtype)}; cast it to one of {', '.join(_SOURCES)}")
    axis = whole_number(axis, "axis")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"x has shape {tuple(shape)}, and so no axis {axis} to cut into blocks")
    kind = kind_of(x)
    if kind.name not in _NAMESPACES:
        raise TypeError(f"x is a {kind.name}, which cannot be cut into blocks; quantize it before copying it over")
    place = kind.place(x)
    with ieee_defaults(), np.errstate(all="ignore"):
        rule = ScaleRule(_rule_name(target, scale_rounding, recipe), *_second_level(target, tensor_scale, amax))
        task = _Task(source, axis % len(shape), target, rule)
        if isinstance(kind, DeviceKind) and kind.cuda_index(place) is not None:
            return _on_device(x, task, kind, place)
        return _on_host(x, task, kind, place)


def _rule_name(target: BlockFormat, rounding: Any, recipe: Any) -> str:
    roundings = ("floor" if target.scale is E8M0 else "nearest", "ceil")
    if rounding is not None and not (isinstance(rounding, str) and rounding in roundings):
        raise ValueError(f"scale_rounding for this format must be one of {roundings}; got {rounding!r}")
    if recipe is not None and not (isinstance(recipe, str) and recipe in RECIPES):
        raise ValueError(f"recipe must be one of {tuple(RECIPES)}; got {recipe!r}")
    if (rounding := rounding or roundings[0]) == "nearest":
        return recipe or "te"
    if recipe is not None:
        raise ValueError("a recipe is for NVFP4 with scales rounded to nearest; leave it out here")
    return rounding


def _second_level(target: BlockFormat, tensor_scale: Any, amax: Any) -> tuple[float, float]:
    """The tensor's scale and its largest magnitude, both in float32, from whichever was given."""
    if amax is not None and tensor_scale is not None:
        raise ValueError("amax stands for tensor_scale=amax / 2688; give only one of them")
    if amax is not None:
        amax = _one_number(amax, "amax") or NVFP4_RANGE  # any scale serves a tensor of zeros
        tensor_scale = amax / NVFP4_RANGE
    number = 1 if tensor_scale is None else _one_number(tensor_scale, "tensor_scale")
    if not 2.0**-100 <= number <= 2.0**100:
        raise ValueError(f"tensor_scale, or amax / 2688, must lie between 2**-100 and 2**100; got {number}")
    if number != 1 and target.scale is E8M0:
        raise ValueError("only NVFP4 has a tensor_scale or an amax; leave it out for an MX format")
    second = float(np.float32(number))
    return second, amax or (NVFP4_RANGE if second == 1 else amax_behind(second))


def _one_number(value: Any, role: str) -> float:
    shape = getattr(value, "shape", None)
    number = value.item() if isinstance(shape, tuple) and prod(shape) == 1 else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{role} must be one number; got {value!r}")
    return number


class _Task(NamedTuple):
    source: Format
    axis: int
    target: BlockFormat
    rule: ScaleRule

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[: self.axis], ceil_div(shape[self.axis], self.target.block), *shape[self.axis + 1 :]


def _on_host(x: Any, task: _Task, kind: Kind, place: Any) -> Blocks:
    codes, (element, scale, _) = stored_codes(x, kind), task.target
    values, scales = new_codes(codes.shape, element, like=codes), new_codes(task.scale_shape(codes.shape), scale)
    for of_values, of_scales in _slabs(codes.shape, codes.strides, task, HOST_SLAB):
        slab = np.require(codes[of_values], task.source.code_dtype, "A").view(task.source.dtype)
        values[of_values], scales[of_scales] = _quantize_slab(slab, task, NUMPY, "cpu")
    return Blocks(kind.from_codes(values, element, place), kind.from_codes(scales, scale, place))


def _on_device(x: Any, task: _Task, kind: DeviceKind, place: Any) -> Blocks:
    element, scale, _ = task.target
    held = kind.empty(tuple(x.shape), element, place), kind.empty(task.scale_shape(x.shape), scale, place)
    results = [array.view(_namespace(kind).uint8) for array in held]
    for indices in _slabs(x.shape, kind.strides(x), task, DEVICE_SLAB):
        for which, piece in enumerate(_quantize_slab(x[indices[0]], task, kind, place)):
            if kind.name == "JAX":
                results[which] = results[which].at[indices[which]].set(piece)
            else:
                results[which][indices[which]] = piece
    return Blocks(*(result.view(array.dtype) for result, array in zip(results, held, strict=True)))


def _slabs(shape: Sequence[int], strides: Sequence[int], task: _Task, limit: int) -> Iterator[tuple[Index, Index]]:
    """Matching indices of values and of scales. A slab holds whole blocks only, or short last blocks only."""
    if 0 in shape:
        return
    axis, block = task.axis, task.target.block
    counts = task.scale_shape(shape)
    for first, last in (0, shape[axis] // block), (shape[axis] // block, counts[axis]):
        cuts: list[list[slice]] = [[] for _ in shape]
        room = limit // block
        for along in sorted(range(len(shape)), key=lambda along: abs(strides[along])):
            start, stop = (first, last) if along == axis else (0, counts[along])
            step = max(min(room, stop - start), 1)
            cuts[along] = [slice(at, min(at + step, stop)) for at in range(start, stop, step)]
            room //= step
        for index in product(*cuts):
            yield (*index[:axis], slice(index[axis].start * block, index[axis].stop * block), *index[axis + 1 :]), index


def _quantize_slab(x: Any, task: _Task, kind: Kind, place: Any) -> tuple[Any, Any]:
    """The codes of the values and of the scales, as uint8."""
    (source, axis, target, rule), xp = task, _namespace(kind)
    if source is FP64 and rule.name in RECIPES:
        x, source = cast(x, FP32), FP32
    least, factors, every_code = _tables(source, target, rule, kind, place)
    integers, width = getattr(xp, f"int{source.bits}"), min(target.block, x.shape[axis])
    bits = x.view(integers).reshape(*x.shape[:axis], x.shape[axis] // width, width, *x.shape[axis + 1 :])
    peaks = xp.amax(bits & (1 << source.bits - 1) - 1, axis=axis + 1)
    codes = xp.searchsorted(least.view(integers), peaks.ravel(), side="right").reshape(peaks.shape)
    blocks, factors = bits.view(x.dtype), factors[codes][*(slice(None),) * axis, :, None]
    if rule.name in RECIPES:  # the libraries round the product to float32 first
        blocks = np.multiply(blocks, factors, dtype=np.float32) if xp is np else quantize(blocks, FP32, factors)
        factors = 1
    if rule.name == "te":  # its reference tells signs by comparing, so -0 becomes +0
        blocks = xp.where(blocks.view(xp.int32) == -1 << 31, 0, blocks)
    return quantize(blocks, target.element, factors).view(xp.uint8).reshape(x.shape), every_code.view(xp.uint8)[codes]


def _namespace(kind: Kind) -> Any:
    return import_module(_NAMESPACES[kind.name])


@lru_cache(maxsize=256)
def _tables(source: Format, target: BlockFormat, rule: ScaleRule, kind: Kind, place: Any) -> tuple[Any, ...]:
    """The rule's steps in `source`, its factors in float32, and every scale, where the array lives."""
    least, factors = steps_of(rule, target)
    nearest = round_to(least, source)
    return (
        kind.from_codes(source.encode(nearest) + (nearest < least), source, place),
        kind.from_codes(FP32.encode(factors), FP32, place),
        kind.from_codes(np.arange(len(factors), dtype=np.uint8), target.scale, place),
    )
