"""`mmaemu.mm`: a library's fp16, bf16 or tf32 matrix multiply."""

from functools import lru_cache, partial
from math import prod
from typing import Any

from mmaemu.arithmetic.epilogue import ADD_BIAS, Epilogue
from mmaemu.arithmetic.formats import BF16, FP16, FP32, TF32, Format, as_format
from mmaemu.arithmetic.order import SPLIT_TILE_BYTES, Order
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import resolve_preset
from mmaemu.hardware.preset import Preset
from mmaemu.library.planning import WIDE_FORMATS, bias_format
from mmaemu.library.recipes import RECIPES, Recipe, resolve_recipe
from mmaemu.library.split_table import Origin, SplitTable, Variant
from mmaemu.library.splits import Workspace, checked_split_k, checked_workspace, look_up_split
from mmaemu.ops import arguments
from mmaemu.ops.arguments import Description, planned
from mmaemu.ops.matmul import with_vectors
from mmaemu.ops.quantize import cast
from mmaemu.ops.routing import route
from mmaemu.ops.tracing import traceable
from mmaemu.plans.matmul import Operands, Plan

_RULES = SplitTable(
    Origin("NVIDIA H100 80GB HBM3", "hopper", "cuBLASLt 13.1", 32 << 20, (), 2560, unsplit_from_outputs=(1 << 22) + 1)
)


@traceable
def mm(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    out_dtype: Any = None,
    preset: str | Preset = "hopper",
    recipe: str | Recipe = "cublas",
    split_k: int | str | SplitTable = "auto",
    in_format: Any = None,
    backend: str = "auto",
    workspace: Workspace = None,
) -> Any:
    """The exact bits of `torch.matmul` or `F.linear` on that hardware, as the inputs' array kind on their device.

    Shapes follow `numpy.matmul`. The library's choices depend on the layout, which is read from the strides, so
    `mm(x, w.T, bias)` is `F.linear(x, w, bias)`. Dask arrays give a lazy result.

    bias        Added in float32 before the result's one rounding.
    out_dtype   float32, float16 or bfloat16; by default that of `a`.
    split_k     "auto" for the library's recorded choice, a number of parts, or a `SplitTable` of your own. Where the
                choice is not known, `NotReproducibleError` is raised; 1 asks for one chain on any preset and shape.
    in_format   "tf32" admits float32, which is rounded as the library does; "fp16" or "bf16" reads uint16 as codes.
    workspace   cuBLASLt's workspace in bytes, on which its splits depend; by default torch's usual one.
    """
    options = out_dtype, preset, recipe, split_k, tuple(in_format) if type(in_format) is list else in_format, workspace
    return _multiply(Operands(a, b, bias=bias), options, backend)


def _multiply(operands: Operands[Any], options: tuple[Any, ...], backend: str) -> Any:
    describe, execute = route(operands)
    a, b = describe(operands.a, "a"), describe(operands.b, "b")
    if len(a[1]) < 2 or len(b[1]) < 2:
        return with_vectors(operands, partial(_multiply, options=options, backend=backend))
    plan = planned(plan_mm, a, b, None if operands.bias is None else describe(operands.bias, "bias"), *options)
    if plan.arithmetic.a is TF32:
        operands = operands._replace(a=_rounded(operands.a), b=_rounded(operands.b.swapaxes(-1, -2)).swapaxes(-1, -2))
    return execute(plan, operands, backend)


def _rounded(x: Any) -> Any:
    """The instruction would cut float32 operands short; the library rounds them first."""
    return x.map_blocks(_rounded, meta=x._meta) if arguments.any_lazy([x]) else cast(x, TF32, "nearest_even")


@lru_cache(maxsize=4096, typed=True)
def plan_mm(
    a: Description,
    b: Description,
    bias: Description | None,
    out_dtype: Any,
    preset: str | Preset,
    recipe: str | Recipe,
    split_k: int | str | SplitTable,
    in_format: Any,
    workspace: Workspace,
) -> Plan:
    hardware, fmt = resolve_preset(preset), _operand_format(a, b, in_format)
    if resolve_recipe(recipe) != RECIPES["cublas"]:
        raise ValueError(f"mm has only the recipe 'cublas', not {resolve_recipe(recipe).name!r}")
    out = (FP32 if fmt is TF32 else fmt) if out_dtype is None else as_format(out_dtype)
    if out not in WIDE_FORMATS:
        raise ValueError(f"the result cannot be {out}; pass an out_dtype among {', '.join(map(str, WIDE_FORMATS))}")
    batch, m, n, k = arguments.product_sizes(a[1], b[1])
    if bias is not None:
        arguments.require_broadcast(bias[1], (*batch, m, n), "bias")
    arithmetic = arguments.instruction(hardware, fmt, fmt)
    split_k, workspace = checked_split_k(split_k), checked_workspace(workspace)
    rows = m * prod(batch) if len(b[1]) == 2 else m  # torch makes one matrix of a stack that shares b
    if isinstance(split_k, int) or not prod((*batch, m, n, k)):
        parts = split_k if isinstance(split_k, int) else 1
    elif n % 8 or k % 8:
        raise NotReproducibleError(f"cuBLAS's order is not known for N = {n}, K = {k}; pass split_k=1 for one chain")
    else:
        variant = Variant("none", fmt.name, fmt.name, out.name, bias=bias is not None)
        parts = look_up_split(split_k if isinstance(split_k, SplitTable) else _RULES, preset, rows, n, k, variant)
    order = Order.contiguous(k, SPLIT_TILE_BYTES // fmt.size, parts)
    epilogue = Epilogue(ending=() if bias is None else (ADD_BIAS,))
    return Plan(arithmetic, batch, m, n, order, out, epilogue, bias and bias_format(bias[0]), hardware)


def _operand_format(a: Description, b: Description, in_format: Any) -> Format:
    first, second = arguments.operand_formats(a[0], b[0], in_format)
    if first != second or first not in (FP16, BF16, TF32):
        raise TypeError(
            f"mm multiplies two operands of fp16, bf16 or tf32, not {first} by {second}; "
            "cast them to one of those, or use mmaemu.scaled_mm for FP8"
        )
    return first
