"""`mmaemu.scaled_mm`: a library's scaled matrix multiply."""

from typing import Any

import numpy as np

from mmaemu.hardware.preset import Preset
from mmaemu.library.planning import NUMBER, plan_scaled_mm
from mmaemu.library.recipes import Recipe
from mmaemu.library.split_table import SplitTable
from mmaemu.library.splits import Workspace
from mmaemu.ops.arguments import hashable_formats, planned
from mmaemu.ops.conversions import converted
from mmaemu.ops.routing import route
from mmaemu.ops.tracing import traceable
from mmaemu.plans.matmul import Operands

_NUMBERS = (float, int, np.floating, np.integer)
_LISTS = (list, tuple)


@traceable
def scaled_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool | None = None,
    *,
    preset: str | Preset = "hopper",
    recipe: str | Recipe = "cublas",
    split_k: int | str | SplitTable = "auto",
    backend: str = "auto",
    in_format: Any = None,
    scale_format: Any = None,
    scaling: str | None = None,
    swizzled: bool | None = None,
    workspace: Workspace = None,
    rows: int | None = None,
) -> Any:
    """The exact bits of `torch._scaled_mm`, or of another library's call, as the inputs' array kind on their device.

    Dask arrays give a lazy result.

    scale_a, scale_b  float32: numbers or one element each; [M, 1] and [1, N]; or per 128 of K, [M or M/128, K/128] and
                      [K/128, N or N/128]. Or Blackwell's e8m0 or e4m3 block scales, alone or as [blocks, tensor scale].
    scale_result      Multiplies the result before an FP8 output. As in torch, wider outputs leave it out.
    out_dtype         float32, float16, bfloat16 or an FP8 dtype; by default that of `a`.
    use_fast_accum    One chain along K, with no promotion. Unset, it follows the recipe: False, but True for "te".
    recipe            "cublas", "te", "deepgemm", "vllm", "rtx4060", "rtx4060-pairwise", or an `mmaemu.Recipe`.
    split_k           "auto" for the library's recorded choice, a number of parts, or a `SplitTable` of your own.
                      Where the choice is not known, `UnknownSplitError` is raised.
    in_format         As in `matmul`, to read uint8 as raw codes; `scale_format` does so for Blackwell's block scales.
    scaling           The layout of float32 scales, such as "1x128,1x128". Needed only where shapes fit several.
    swizzled          Whether Blackwell's block scales are in cuBLAS's tiles, as torch takes them. Otherwise they are
                      shaped as `matmul` takes them.
    workspace         cuBLASLt's workspace in bytes, on which its splits depend; by default the recipe's own.
    rows              The M of the real call, where `a` holds only some of its rows, or the rows of several such calls.
    """
    block_a = block_b = None
    if isinstance(scale_a, _LISTS) or isinstance(scale_b, _LISTS):
        (block_a, scale_a), (block_b, scale_b) = _levels(scale_a, "scale_a"), _levels(scale_b, "scale_b")
    operands = Operands(a, b, None, block_a, block_b, scale_a, scale_b, bias, scale_result)
    describe, execute = route(operands)
    plan, conversions = planned(
        plan_scaled_mm,
        describe(a, "a"),
        describe(b, "b"),
        None if block_a is None else describe(block_a, "scale_a[0]"),
        None if block_b is None else describe(block_b, "scale_b[0]"),
        NUMBER if _is_number(scale_a) else describe(scale_a, "scale_a"),
        NUMBER if _is_number(scale_b) else describe(scale_b, "scale_b"),
        None if bias is None else describe(bias, "bias"),
        None
        if scale_result is None
        else NUMBER
        if _is_number(scale_result)
        else describe(scale_result, "scale_result"),
        out_dtype,
        use_fast_accum,
        preset,
        recipe,
        split_k,
        hashable_formats(in_format),
        scale_format,
        scaling,
        swizzled,
        workspace,
        rows,
    )
    return execute(plan, converted(operands, conversions) if conversions else operands, backend)


def _levels(scale: Any, role: str) -> tuple[Any, Any]:
    levels = scale if isinstance(scale, _LISTS) else [scale]
    if len(levels) not in (1, 2):
        raise ValueError(f"{role} is a list of {len(levels)}; pass one array, or [block scales, tensor scale]")
    return levels[0] if len(levels) == 2 else None, levels[-1]


def _is_number(scale: Any) -> bool:
    return isinstance(scale, _NUMBERS) and not isinstance(scale, bool)
