"""`alpha * a @ b + beta * c`, handed to the library in the way that torch hands it to cuBLAS."""

import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmaemu import library
from mmaemu.arithmetic.formats import TF32, as_format
from mmaemu.errors import NotReproducibleError
from mmaemu.hardware.chips import resolve_preset
from mmaemu.torch import settings
from mmaemu.torch.blocks import Run
from mmaemu.torch.operators import with_workspace

_library_gemm = inspect.unwrap(library.gemm)  # these calls run below torch's tracers


class Call(NamedTuple):
    """What surrounds one call of an operator. `run` is None for a traced graph that runs outside any block."""

    name: str
    run: Run | None
    options: dict[str, Any]
    out: Tensor | None
    tf32: bool


def require(condition: bool, message: str) -> None:
    """For calls that torch itself refuses, with its type of error."""
    if not condition:
        raise RuntimeError(message)


@cache
def has_instruction(preset: Any, dtype: torch.dtype) -> bool:
    fmt = TF32 if dtype is torch.float32 else as_format(dtype)
    return resolve_preset(preset).arithmetic(fmt, fmt) is not None


def gemm(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 0,
    out_dtype: torch.dtype | None = None,
    may_fuse: bool = False,
) -> Tensor:
    """For matrices or equal stacks of them. `may_fuse` lets a vector `c` go to cuBLASLt as a bias."""
    dtype, shape = out_dtype or a.dtype, (*a.shape[:-1], b.shape[-1])
    _check(call.name, a, b, c, dtype, shape)
    if beta == 0:
        c = None
    if not (a.numel() and b.numel()):
        return a.new_zeros(shape, dtype=dtype) if c is None else (c.to(dtype).expand(shape) * beta).contiguous()
    if a.element_size() > 2 and not (call.tf32 and a.dtype is torch.float32):
        return _without_tensor_cores(a, b, c, alpha)
    if not has_instruction(call.options["preset"], a.dtype):
        raise NotReproducibleError(f"preset {resolve_preset(call.options['preset']).name!r} cannot multiply {a.dtype}")
    fused = may_fuse and c is not None and beta == 1 and _is_bias(call, c, b)
    settings.require_usual_sums(a.dtype, split_is_given=call.options["split_k"] != "auto")
    options = call.options | {"recipe": "cublas"}  # the other recipes are those of FP8 libraries
    options = with_workspace(call.run, options, through_lt=fused or settings.prefers_lt())
    if settings.prefers_lt() and not fused:
        options |= settings.always_through_lt(options["workspace"])
    options |= {"out_dtype": dtype, "in_format": "tf32" if a.dtype is torch.float32 else None}
    options |= {"fused_bias": fused, "rounded_parts": settings.rounds_parts(a.dtype)}
    if call.out is not None and call.out.shape == shape and _by_columns(call.out):
        addend = None if c is None else c.expand(shape).mT
        return _library_gemm(b.mT, a.mT, addend, alpha, beta, **options).contiguous().mT
    return _library_gemm(a, b, c, alpha, beta, **options).contiguous()


def _check(name: str, a: Tensor, b: Tensor, c: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"{name}: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if b.dtype is not a.dtype or (c is not None and c.dtype not in (a.dtype, dtype)):
        dtypes = ", ".join(str(each.dtype) for each in (c, a, b) if each is not None)
        raise RuntimeError(f"{name}: the tensors must have the same dtype, but have {dtypes}")
    if dtype is not a.dtype and (dtype is not torch.float32 or a.element_size() != 2):
        raise RuntimeError(f"{name}: out_dtype must be {a.dtype}, or float32 for 16-bit operands; got {dtype}")
    if c is not None and c.shape != shape[-1:]:
        c.expand(shape)


def _is_bias(call: Call, c: Tensor, b: Tensor) -> bool:
    """torch's conditions for cuBLASLt's bias epilogue. Otherwise it copies `c` into the result, and adds to that."""
    if call.run is not None and call.run.environment.DISABLE_ADDMM_CUDA_LT == "1":
        return False
    is_row = c.shape[-1:] == b.shape[1:] and c.numel() == b.shape[1] and c.is_contiguous()
    return is_row and min(b.shape) > 1 and (call.out is None or call.out.is_contiguous())


def _by_columns(out: Tensor) -> bool:
    """cuBLAS writes columns, so torch asks it for the transposed product only if the result is held in rows."""
    return not out.is_contiguous() and out.stride(-2) == 1 and out.stride(-1) >= out.shape[-2]


def _without_tensor_cores(a: Tensor, b: Tensor, c: Tensor | None, alpha: float) -> Tensor:
    """A sum of one product has no order. Rotary embeddings are built from such outer products."""
    if a.shape[-1] == 1 and c is None and alpha == 1 and not a.is_complex():
        products = (a * b).contiguous()
        if not (products.isnan() | (products == 0) & products.signbit()).any():  # these depend on cuBLAS's kernel
            return products
    raise NotReproducibleError(
        f"cuBLAS's order of sums for {a.dtype} is not known; use a 16-bit dtype, or ops='matmul' to leave it native"
    )
