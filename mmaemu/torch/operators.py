"""The custom operators `mmaemu::scaled_mm` and `mmaemu::scaled_mm_v2`: aten's two schemas, plus `options`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from mmaemu.library import scaled_mm as library_call
from mmaemu.ops.torch_operators import define
from mmaemu.torch.blocks import Run, active_run, rows_override
from mmaemu.torch.options import decode_options, encode_options, inheriting
from mmaemu.torch.scale_recipes import read_scale_recipes
from mmaemu.torch.settings import changed_workspace

Function = TypeVar("Function", bound=Callable[..., Any])

_OUTSIDE_A_BLOCK = encode_options()
_SKIP = eval_frame._FrameAction.SKIP


def never_compiled(function: Function) -> Function:
    """Keep dynamo from compiling a function that the eager part of a compiled one reaches. It adds no wrapper."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    return function


def in_force(options: str | None, name: str) -> tuple[Run | None, dict[str, Any]]:
    """The block that governs a call of the operator `name`, which is counted there, and the call's options."""
    run = active_run()
    if run is not None:
        run.calls[name] += 1
    chosen = decode_options(inheriting(options, _OUTSIDE_A_BLOCK if run is None else run.encoded))
    return run, chosen if (rows := rows_override()) is None else chosen | {"rows": rows}


def with_workspace(run: Run | None, options: dict[str, Any], through_lt: bool) -> dict[str, Any]:
    """A block stands for torch's own calls, whose workspace depends on torch's version and settings."""
    if run is None or options["recipe"] != "cublas" or not (changed := changed_workspace(run.environment, through_lt)):
        return options
    if options["workspace"] is None:
        return options | {"workspace": changed}
    if through_lt or options["workspace"] != changed.size:
        return options
    return options | {"plain_workspace": changed.size}


def multiply_scaled(
    options: dict[str, Any],
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    _require_matrices(a, b)
    swizzled = None if scale_a.dtype is torch.float32 else True  # this call takes Blackwell's scales in no other form
    named = {"use_fast_accum": use_fast_accum, "swizzled": swizzled, **options}
    result = library_call(a, b, scale_a, scale_b, _as_row(bias, b), scale_result, out_dtype, **named)
    return result.contiguous()  # the layout that `_empty_product` promises to the compiler


def multiply_scaled_v2(
    options: dict[str, Any],
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    _require_matrices(a, b)
    if list(contraction_dim) not in ([], [1, 0], [-1, 0], [1, -2], [-1, -2]):
        raise ValueError(f"contraction_dim must be (1, 0); got {tuple(contraction_dim)}: transpose the operand instead")
    scales = read_scale_recipes(a, b, (scale_a, recipe_a, swizzle_a), (scale_b, recipe_b, swizzle_b))
    named = {"use_fast_accum": use_fast_accum, **scales, **options}
    return library_call(a, b, bias=_as_row(bias, b), out_dtype=out_dtype, **named).contiguous()


def written_to(out: Tensor, result: Tensor) -> Tensor:
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype} but the result has {result.dtype}; make them the same")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _as_row(bias: Tensor | None, b: Tensor) -> Tensor | None:
    """torch reads any N elements as a row."""
    return bias.reshape(-1) if bias is not None and bias.dim() > 1 and bias.numel() == b.shape[1] else bias


@never_compiled
def _kernel(name: str, multiply: Callable[..., Tensor], *args: Any, options: str | None = None) -> Tensor:
    return multiply(with_workspace(*in_force(options, name), through_lt=True), *args)


def _require_matrices(a: Tensor, b: Tensor) -> None:
    if a.dim() != 2 or b.dim() != 2:
        raise ValueError(
            f"torch's scaled matmul takes matrices; got shapes {tuple(a.shape)} and {tuple(b.shape)}. "
            "Flatten the batch, or call mmaemu.scaled_mm"
        )


def _empty_product(out_dtype_at: int) -> Callable[..., Tensor]:
    def fake(*args: Any, options: str | None = None) -> Tensor:
        a, b = args[:2]
        _require_matrices(a, b)
        out_dtype = args[out_dtype_at] if len(args) > out_dtype_at else None  # torch leaves out trailing defaults
        return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype or a.dtype)

    return fake


scaled_mm = define(
    "scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias=None, Tensor? scale_result=None,"
    " ScalarType? out_dtype=None, bool use_fast_accum=False, *, str? options=None) -> Tensor",
    partial(_kernel, "_scaled_mm", multiply_scaled),
    _empty_product(out_dtype_at=6),
)
scaled_mm_v2 = define(
    "scaled_mm_v2(Tensor self, Tensor mat2, Tensor[] scale_a, int[] recipe_a, int[] swizzle_a, Tensor[] scale_b,"
    " int[] recipe_b, int[] swizzle_b, Tensor? bias, ScalarType? out_dtype, int[] contraction_dim=[],"
    " bool use_fast_accum=False, *, str? options=None) -> Tensor",
    partial(_kernel, "_scaled_mm_v2", multiply_scaled_v2),
    _empty_product(out_dtype_at=9),
)
