"""`sum`, `mean`, `softmax` and `log_softmax`."""

from dataclasses import dataclass
from math import nan, prod

import numpy as np
import torch
from torch import Tensor

from mmaemu.arithmetic.codes import narrow, widen
from mmaemu.arithmetic.expressions import Expr, fma
from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.arithmetic.functions import exp_factors, expf, logf
from mmaemu.plans.formulas import RowOrder
from mmaemu.torch.exact import orders
from mmaemu.torch.exact.conversions import cast
from mmaemu.torch.exact.kernels import folded, format_of, mapped
from mmaemu.torch.exact.refusal import Refusal
from mmaemu.torch.exact.steps import alike_in_each_step, results_on_the_card

_SHARED_BYTES = (48 << 10) - 128  # that a row of a softmax may take


@dataclass(frozen=True)
class _Sum:
    """Its one other input is a factor for the result."""

    source: Format
    out: Format
    states = results = 1

    def step(self, *given: Expr) -> tuple[Expr, ...]:
        return (given[0] + widen(given[1], self.source),)

    def merge(self, *totals: Expr) -> tuple[Expr, ...]:
        return (totals[0] + totals[1],)

    def finish(self, *given: Expr) -> tuple[Expr, ...]:
        return (narrow(given[0] * widen(given[1], FP32), self.out),)


@dataclass(frozen=True)
class _SumOfExponentials(_Sum):
    """Its one other input is the row's largest value."""

    log: bool
    fused: bool

    def step(self, *given: Expr) -> tuple[Expr, ...]:
        total, x = given[0], widen(given[1], self.source) - widen(given[2], self.source)
        return (fma(*exp_factors(x), total) if self.fused else total + expf(x),)

    def finish(self, *given: Expr) -> tuple[Expr, ...]:
        return (narrow(logf(given[0]) if self.log else given[0], self.out),)


def total(
    x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor | None:
    dtype = dtype or x.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return _reduce(x, dim, keepdim, dtype, is_mean=False)
    return cast(x, dtype).sum(dim, keepdim, dtype=dtype) if x.is_floating_point() else None


def running_total(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor | None:
    dtype = dtype or x.dtype
    if dtype.is_floating_point or dtype.is_complex:
        raise Refusal("it is known only for integers, as the card's order of additions can vary from run to run")
    return cast(x, dtype).cumsum(dim, dtype=dtype) if x.is_floating_point() else None


def mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(x, dim, keepdim, dtype or x.dtype, is_mean=True)


def softmax(x: Tensor, dim: int, half_to_float: bool, log: bool = False) -> Tensor:
    source, dtype = format_of(x.dtype), torch.float32 if half_to_float else x.dtype
    if not x.ndim or not x.numel():
        return softmax(x[None], dim, half_to_float, log)[0] if x.numel() else x.new_empty(x.shape, dtype=dtype)
    x = x.contiguous()
    top = x.amax(dim, keepdim=True)
    order, in_one_warp = _softmax_order(x, dim % x.ndim, half_to_float)
    folding = _SumOfExponentials(source, FP32, log, fused=log or not in_one_warp)
    sums = folded(folding, alike_in_each_step(order), x, [dim % x.ndim], torch.float32, top)[0]
    return mapped(_log_softmax if log else _softmax, dtype, x, top, sums)


def _softmax(x: Expr, top: Expr, total: Expr) -> Expr:
    return expf(x - top) / total


def _log_softmax(x: Expr, top: Expr, log_total: Expr) -> Expr:
    return x - top - log_total


def _softmax_order(x: Tensor, dim: int, half_to_float: bool) -> tuple[RowOrder, bool]:
    length, inner, size = x.shape[dim], prod(x.shape[dim + 1 :]), x.element_size()
    if length * inner >= 1 << 31:
        raise Refusal("its rows span 2^31 elements or more")
    if inner > 1:
        threads = 1 << min(1024 // inner, length).bit_length() - 1 if inner <= 64 <= length else 1
        return orders.dealt(length, threads, stride=inner), False
    if length <= (1024 if half_to_float else 2048):
        return orders.dealt(length, min(1 << (length - 1).bit_length(), orders.WARP)), True
    if length <= 9 * 1024 and not half_to_float:
        return orders.dealt(length, 1024, by_warps=True), False
    vector = orders.VECTOR_BYTES // size
    first = int(x.storage_offset()) % vector
    if length * size < _SHARED_BYTES and not first and not length % vector:
        return orders.dealt(length, 1024, vector, by_warps=True), False
    return orders.long_softmax(length, 1024, vector, first), False


def _reduce(x: Tensor, dim: list[int] | None, keepdim: bool, dtype: torch.dtype, is_mean: bool) -> Tensor:
    out = format_of(dtype)
    if not (dtype == torch.float32 and x.dtype in (torch.float16, torch.bfloat16)):
        x = cast(x, dtype)
    rank = max(x.ndim, 1)
    axes = {axis % rank for axis in dim} if dim else set(range(rank))
    if not x.numel() or (dim and (len(axes) < len(dim) or not -rank <= min(dim) <= max(dim) < rank)):
        return x.sum(dim, keepdim, dtype=dtype).fill_(nan if is_mean else 0)  # nothing to add, or torch's own error
    layout = [(axis in axes, pair) for axis, pair in enumerate(zip(x.shape, x.stride(), strict=True)) if pair[0] > 1]
    if max(sum((length - 1) * stride for _, (length, stride) in layout) * x.element_size(), x.numel()) >= (1 << 31) - 1:
        raise Refusal("torch cuts a tensor of 2 GiB or more into pieces, which is not emulated", "use a smaller batch")
    reduced, kept = (tuple(pair for among, pair in layout if among == wanted) for wanted in (True, False))
    results = results_on_the_card(prod(length for length, _ in kept))
    order = alike_in_each_step(orders.reduction(reduced, kept, x.element_size(), int(x.storage_offset()) % 8, results))
    factor = np.float32(results) / np.float32(results * prod(length for length, _ in reduced)) if is_mean else 1
    result = folded(_Sum(format_of(x.dtype), out), order, x, tuple(axes), dtype, float(factor))
    return result.view([1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes])
