"""Checking a `scaled_mm` call, given its arrays' dtypes and shapes, and planning it."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import BF16, FP16, FP32, INPUT_FORMATS, Format, as_format, dtype_name
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.choices import Variant
from mmaemu.library.recipes import Recipe, resolve_recipe
from mmaemu.library.scales import BLOCK, LAYOUTS, find_layout, scale_shapes
from mmaemu.library.scaling import epilogue_of
from mmaemu.library.split_table import SplitTable
from mmaemu.library.splits import Workspace
from mmaemu.ops import arguments
from mmaemu.ops.arguments import Description
from mmaemu.ops.conversions import Conversions, dropped, from_number, reshaped, swizzled_size, unswizzled
from mmaemu.plans.matmul import Plan, Shape

NUMBER: Description = ("number", ())  # a scale given as a Python or NumPy number
_FLAG = int | np.bool
WIDE_FORMATS = (FP32, FP16, BF16)
OUT_FORMATS = (*WIDE_FORMATS, *(fmt for fmt in INPUT_FORMATS if fmt.bits == 8))


@lru_cache(maxsize=4096, typed=True)
def plan_scaled_mm(
    a: Description,
    b: Description,
    block_a: Description | None,
    block_b: Description | None,
    scale_a: Description,
    scale_b: Description,
    bias: Description | None,
    scale_result: Description | None,
    out_dtype: Any,
    fast: bool | None,
    preset: str | Preset,
    recipe: str | Recipe,
    split_k: int | str | SplitTable,
    in_format: Any,
    scale_format: Any,
    layout: str | None,
    swizzled: bool | None,
    workspace: Workspace,
    rows: int | None = None,
) -> tuple[Plan, Conversions]:
    hardware, library = resolve_preset(preset), resolve_recipe(recipe)
    if min(len(a[1]), len(b[1])) < 2:
        raise ValueError(f"a and b must be matrices or stacks of them; got shapes {tuple(a[1])} and {tuple(b[1])}")
    formats = arguments.operand_formats(a[0], b[0], in_format)
    if any(fmt.size > 1 for fmt in formats):
        raise TypeError(
            f"scaled_mm multiplies FP8, FP6 and FP4, not {formats[0]} by {formats[1]}; "
            "cast with mmaemu.quantize(x, 'e4m3'), or use mmaemu.matmul or mmaemu.mm"
        )
    if not isinstance(fast, _FLAG | None) or not isinstance(swizzled, _FLAG | None):
        raise TypeError(f"use_fast_accum and swizzled must be True or False; got {fast!r} and {swizzled!r}")
    conversions = dict(arguments.unpackings(a[0], b[0]))
    call = _Call(library, *arguments.product_sizes(*arguments.value_shapes(a, b)), conversions)
    out = _out_format(out_dtype, formats[0])

    if block_a or block_b:
        arithmetic = call.block_instruction(hardware, formats, (block_a, block_b), "block", scale_format, swizzled)
        layout = call.layout(scale_a, scale_b, "tensor")
    elif _holds_block_scales(scale_a, scale_format):
        arithmetic = call.block_instruction(hardware, formats, (scale_a, scale_b), "scale", scale_format, swizzled)
        layout = None
    else:
        arithmetic = arguments.instruction(hardware, *formats)
        layout = call.layout(scale_a, scale_b, layout)
    if scale_result is not None:
        call.read_scale_result(scale_result, out)
    addend = None if bias is None else call.read_bias(bias)

    # Only tensor-wise and row-wise scales leave a choice of accumulation.
    if arithmetic.scale or layout is None:
        kind_of_scales, fast, run = f"{arithmetic.scale}/{arithmetic.scale_block}", False, None
    elif LAYOUTS[layout].per_run:
        kind_of_scales, fast, run = layout, False, BLOCK
    else:
        fast = library.fast_accum if fast is None else fast
        kind_of_scales, run = layout, None if fast else library.run_on(hardware)
    variant = Variant(kind_of_scales, formats[0].name, formats[1].name, out.name, bool(fast), bias is not None)
    m = call.m if rows is None else arguments.positive_int(rows, "rows", arguments.MAX_SIDE)
    sizes = m * (prod(call.batch) > 0), call.n, call.k
    parts = library.parts(split_k, preset, sizes, variant, workspace)
    order = library.order(kind_of_scales, call.k, parts, run)

    scaling = None if layout is None else library.scaling(layout, m, split=order.parts > 1)
    if scaling is None or (scaling.per_run and call.k == 0):  # without a run there is no scale to read
        scaling = None
        conversions.update(scale_a=dropped, scale_b=dropped)
    epilogue = epilogue_of(scaling, bias is not None, scale_result is not None and out not in WIDE_FORMATS)
    out = arithmetic.output_format(out)
    return Plan(arithmetic, call.batch, call.m, call.n, order, out, epilogue, addend, hardware), conversions


def bias_format(dtype: Any) -> Format:
    fmt = next((fmt for fmt in WIDE_FORMATS if fmt.dtype_name == dtype_name(dtype)), None)
    if fmt is None:
        raise TypeError(f"bias has dtype {dtype_name(dtype)}; cast it to float32, float16 or bfloat16")
    return fmt


def _out_format(out_dtype: Any, default: Format) -> Format:
    out = default if out_dtype is None else as_format(out_dtype)
    if out not in OUT_FORMATS:
        raise ValueError(f"the result cannot be {out}; pass an out_dtype among {', '.join(map(str, OUT_FORMATS))}")
    return out


def _holds_block_scales(scale: Description, scale_format: Any) -> bool:
    return scale_format is not None or dtype_name(scale[0]) in ("uint8", "float8_e8m0fnu", "float8_e4m3fn")


@dataclass(frozen=True)
class _Call:
    """A call's sizes. Its methods check one argument each, and note in `conversions` what that one needs."""

    recipe: Recipe
    batch: Shape
    m: int
    n: int
    k: int
    conversions: Conversions

    def layout(self, scale_a: Description, scale_b: Description, layout: str | None) -> str:
        if layout is not None:
            self.recipe.require_layout(layout)
        allowed = list(self.recipe.scalings) if layout is None else [layout]
        sizes = self.m, self.n, self.k
        found = find_layout(allowed, tuple(scale_a[1]), tuple(scale_b[1]), self.batch, *sizes)
        if found is None:
            options = "; ".join("{} and {} ({})".format(*scale_shapes(name, *sizes), name) for name in allowed)
            raise ValueError(
                f"scale_a and scale_b have shapes {tuple(scale_a[1])} and {tuple(scale_b[1])}; for M, N, K = {sizes} "
                f"recipe {self.recipe.name!r} takes {options}"
            )
        self._read_scale("scale_a", scale_a, found[1])
        self._read_scale("scale_b", scale_b, found[2])
        return found[0]

    def block_instruction(
        self,
        preset: Preset,
        formats: tuple[Format, Format],
        scales: tuple[Description | None, Description | None],
        held_in: str,
        scale_format: Any,
        swizzled: bool | None,
    ) -> Arithmetic:
        """The instruction for Blackwell's block scales, which arrived as the operands `held_in`_a and `held_in`_b."""
        if scales[0] is None or scales[1] is None:
            raise ValueError("only one of scale_a and scale_b is [block scales, tensor scale]; give the other 1.0 too")
        scale = arguments.block_scale_format(scales[0][0], scales[1][0], scale_format)
        shapes = tuple(scales[0][1]), tuple(scales[1][1])
        block = 32 if scale.name == "e8m0" else 16
        count = ceil_div(self.k, block)
        sizes = swizzled_size(self.m, count), swizzled_size(self.n, count)
        fits_tiles = sizes == tuple(map(prod, shapes))
        fits_plain = (shapes[0][-2:], shapes[1][-2:]) == ((self.m, count), (count, self.n))
        if fits_tiles and swizzled:
            self.conversions["block_a"] = unswizzled(f"{held_in}_a", self.m, count, k_axis=-1)
            self.conversions["block_b"] = unswizzled(f"{held_in}_b", self.n, count, k_axis=-2)
        elif fits_plain and not swizzled:
            for side, shape in zip("ab", shapes, strict=True):
                self._require_batch(f"scale_{side}", shape)
                self.conversions[f"block_{side}"] = attrgetter(f"{held_in}_{side}")
        else:
            raise ValueError(
                f"the {scale} block scales have shapes {shapes[0]} and {shapes[1]}; swizzled they hold {sizes[0]} and "
                f"{sizes[1]} elements, and plain they have shapes {(self.m, count)} and {(count, self.n)}. "
                "Pass swizzled=True for scales in cuBLAS's tiles, as torch takes them; plain ones for b may need .T"
            )
        return arguments.instruction(preset, *formats, FP32, scale, block)

    def read_scale_result(self, scale: Description, out: Format) -> None:
        if prod(scale[1]) != 1:
            raise ValueError(f"scale_result must be one number; got shape {tuple(scale[1])}")
        self._read_scale("scale_result", scale, tuple(scale[1]) if len(scale[1]) <= 2 else ())
        if out in WIDE_FORMATS:
            self.conversions["scale_result"] = dropped

    def read_bias(self, bias: Description) -> Format:
        shape, result = tuple(bias[1]), (*self.batch, self.m, self.n)
        if shape[-1:] != (self.n,) and prod(shape) == self.n and self.n in shape:  # torch reads any N elements as a row
            if arguments.broadcasts(shape, result) and 0 not in result:
                raise ValueError(
                    f"a bias of shape {shape} could hold one value for each of the {self.n} columns, or broadcast to "
                    f"{result}; reshape it to {(self.n,)} for the first, or broadcast it to {result} yourself"
                )
            self.conversions["bias"] = reshaped("bias", (self.n,))
        elif len(shape) > len(result) and prod(shape) == self.n == shape[-1]:
            self.conversions["bias"] = reshaped("bias", (self.n,))
        else:
            arguments.require_broadcast(shape, result, "bias")
        return bias_format(bias[0])

    def _read_scale(self, role: str, scale: Description, shape: Shape) -> None:
        if scale[0] is NUMBER[0]:
            self.conversions[role] = from_number(role)
            return
        if dtype_name(scale[0]) != FP32.dtype_name:
            raise TypeError(f"{role} has dtype {dtype_name(scale[0])}; cast it to float32, as the library needs it")
        self._require_batch(role, shape)
        if shape != tuple(scale[1]):
            self.conversions[role] = reshaped(role, shape)

    def _require_batch(self, role: str, shape: Shape) -> None:
        arguments.require_broadcast(shape, (*self.batch, *shape[-2:]), role)
