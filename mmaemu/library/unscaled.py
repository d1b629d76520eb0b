"""`mmaemu.mm` and `mmaemu.library.gemm`: a library's fp16, bf16 or tf32 matrix multiply."""

from functools import partial
from typing import Any

from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.preset import Preset
from mmaemu.library.posing import placement_of
from mmaemu.library.recipes import Recipe
from mmaemu.library.split_table import SplitTable
from mmaemu.library.splits import Workspace
from mmaemu.library.unscaled_planning import Request, plan_mm
from mmaemu.ops.arguments import hashable_formats, planned
from mmaemu.ops.conversions import as_float, converted
from mmaemu.ops.matmul import with_vectors
from mmaemu.ops.routing import route
from mmaemu.ops.tracing import traceable
from mmaemu.plans.matmul import Operands

_PLAIN = Request()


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
    layout: str | None = None,
    rows: int | None = None,
) -> Any:
    """The exact bits of `torch.matmul` or `F.linear` on that hardware, as the inputs' array kind on their device.

    Shapes follow `numpy.matmul`. The library's choices depend on the layout, which is read from the strides, so
    `mm(x, w.T, bias)` is `F.linear(x, w, bias)`. Dask arrays give a lazy result.

    bias        N elements, as in `F.linear`; or anything that broadcasts to the result, as in `torch.addmm`.
    out_dtype   float32, float16 or bfloat16; by default that of `a`.
    split_k     "auto" for the library's recorded choice, a number of parts, or a `SplitTable` of your own. Where the
                choice is not known, `NotReproducibleError` is raised; 1 asks for one chain on any preset and shape.
    in_format   "tf32" admits float32, which is rounded as the library does; "fp16" or "bf16" reads uint16 as codes.
    workspace   cuBLASLt's workspace in bytes, by default torch's 1 MiB. Only calls with a bias go through cuBLASLt.
    layout      In place of the strides: a letter each for a and b, "n" if held by rows and "t" if by columns.
    rows        The M of the real call, where `a` holds only some of its rows, or the rows of several such calls.
    """
    options = _PLAIN, out_dtype, preset, recipe, split_k, hashable_formats(in_format), workspace, layout, rows
    return _multiply(Operands(a, b, bias=bias), options, backend)


@traceable
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: float = 1,
    beta: float = 1,
    *,
    fused_bias: bool = True,
    rounded_parts: bool = True,
    plain_workspace: int | None = None,
    out_dtype: Any = None,
    preset: str | Preset = "hopper",
    recipe: str | Recipe = "cublas",
    split_k: int | str | SplitTable = "auto",
    in_format: Any = None,
    backend: str = "auto",
    workspace: Workspace = None,
    layout: str | None = None,
    rows: int | None = None,
) -> Any:
    """The exact bits of `torch.addmm` or `torch.baddbmm`: `alpha * a @ b + beta * c`. Other options are `mm`'s.

    fused_bias      False where torch would not hand a row `c` to cuBLASLt: in place, or with a column-major result.
    rounded_parts   torch's `allow_bf16_reduced_precision_reduction`, or its twin for fp16.
    plain_workspace The bytes that a call gets if it does not go through cuBLASLt; by default torch's 32 MiB.
    """
    alpha, beta = as_float(alpha, "alpha"), as_float(beta, "beta")
    if alpha == 0:
        raise NotReproducibleError("cuBLAS's result for alpha = 0 has not been recorded; compute beta * c yourself")
    c = None if beta == 0 else c
    request = Request(alpha != 1, c is not None and beta != 1, fused_bias, rounded_parts, plain_workspace)
    scales = dict.fromkeys(["scale_a"] * request.has_alpha, alpha) | dict.fromkeys(["scale_b"] * request.has_alpha, 1)
    scales |= dict.fromkeys(["scale_result"] * request.has_beta, beta)
    options = request, out_dtype, preset, recipe, split_k, hashable_formats(in_format), workspace, layout, rows
    return _multiply(Operands(a, b, bias=c), options, backend, scales)


def _multiply(
    operands: Operands[Any], options: tuple[Any, ...], backend: str, scales: dict[str, float] | None = None
) -> Any:
    describe, execute = route(operands)
    bias = operands.bias
    a, b = describe(operands.a, "a"), describe(operands.b, "b")
    if len(a[1]) < 2 or len(b[1]) < 2:
        multiply = partial(_multiply, options=options, backend=backend, scales=scales)
        if len(b[1]) == 2 and getattr(bias, "ndim", 0) == 1:  # as in F.linear, the bias stays a bias
            return with_vectors(operands._replace(bias=None), lambda each: multiply(each._replace(bias=bias)))
        return with_vectors(operands, multiply)
    c = None if bias is None else describe(bias, "bias")
    placements = placement_of(operands.a), placement_of(operands.b), None if bias is None else placement_of(bias)
    plan, conversions = planned(plan_mm, a, b, c, placements, *options)
    if conversions:
        operands = converted(operands._replace(**scales) if scales else operands, conversions)
    return execute(plan, operands, backend)
