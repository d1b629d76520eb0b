"""`layer_norm` and `rms_norm`. Aligned rows of a multiple of four go to one kernel, and all others to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from mmaemu.arithmetic.codes import narrow, widen
from mmaemu.arithmetic.expressions import Expr, fma, where
from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.arithmetic.functions import rsqrtf
from mmaemu.torch.exact import orders
from mmaemu.torch.exact.kernels import folded, format_of, mapped
from mmaemu.torch.exact.refusal import Refusal


@dataclass(frozen=True)
class _Moments:
    """Welford's mean, sum of squared deviations and count. The results are the mean and 1 / sqrt(variance + eps)."""

    source: Format
    centred: bool
    states, results = 3, 2

    def step(self, *given: Expr) -> tuple[Expr, ...]:
        mean, squares, count, x = *given[:3], widen(given[3], self.source)
        new_mean = mean + (x - mean) / (count + 1)
        return new_mean, fma(x - mean, x - new_mean, squares), count + 1

    def merge(self, *states: Expr) -> tuple[Expr, ...]:
        mean, squares, count, other_mean, other_squares, other_count = states
        delta, share = other_mean - mean, other_count / (count + other_count)
        merged = (
            fma(delta, share, mean),
            fma(delta * delta * count, share, squares + other_squares),
            count + other_count,
        )
        return tuple(
            where(count.equals(0), other, where(other_count.equals(0), own, both))
            for own, other, both in zip(states[:3], states[3:], merged, strict=True)
        )

    def finish(self, *given: Expr) -> tuple[Expr, ...]:
        mean, squares, count, eps = given
        variance = squares / count if self.centred else fma(mean, mean, squares / count)
        return narrow(mean, FP32), narrow(rsqrtf(variance + widen(eps, FP32)), FP32)


@dataclass(frozen=True)
class _VectorizedMoments(_Moments):
    """It multiplies by reciprocals, and for `rms_norm` only adds up squares."""

    def step(self, *given: Expr) -> tuple[Expr, ...]:
        mean, squares, count, x = *given[:3], widen(given[3], self.source)
        if not self.centred:
            return mean, fma(x, x, squares), count + 1
        new_mean = fma(x - mean, 1 / (count + 1), mean)
        return new_mean, fma(x - mean, x - new_mean, squares), count + 1

    def merge(self, *states: Expr) -> tuple[Expr, ...]:
        mean, squares, count, other_mean, other_squares, other_count = states
        both, delta = count + other_count, mean - other_mean
        if not self.centred:
            return mean, squares + other_squares, both
        share, other_share = count * (1 / both), other_count * (1 / both)
        mean = fma(other_mean, other_share, share * mean)
        squares = fma(delta * delta * other_count, share, squares + other_squares)
        return where(both > 0, mean, 0), where(both > 0, squares, 0), both


def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool = True
) -> tuple[Tensor, ...]:
    source, first = format_of(x.dtype), x.ndim - len(shape)
    affine = [each.contiguous() for each in (weight, bias) if each is not None]
    if not shape or any(tuple(each) != tuple(shape) for each in (x.shape[first:], *(a.shape for a in affine))):
        raise RuntimeError(f"the input's last axes, the weight and the bias must all have the shape {list(shape)}")
    if any(each.dtype != x.dtype for each in affine):
        raise Refusal("the card takes only a weight and a bias of the input's dtype", "convert them")
    x, length = x.contiguous(), prod(shape)
    if not 0 < length <= 1 << 24:
        raise Refusal(f"it is known for rows of 1 to 2^24 elements, not {length}")
    vectorized = not any(count % 4 for count in (length, *(each.storage_offset() for each in (x, *affine))))
    if vectorized and weight is None and bias is not None:
        raise Refusal(
            "with a bias and no weight, the card fuses only some of its additions", "give it a weight of ones"
        )
    folding = (_VectorizedMoments if vectorized else _Moments)(source, centred)
    order = orders.dealt(length, *((128, 4) if vectorized else (512, 1)), by_warps=True)
    mean, scale = folded(folding, order, x, range(first, x.ndim), torch.float32, eps)
    no_bias = 0.0 if centred and not vectorized else -0.0  # adding -0 changes nothing
    given = (x, mean if centred else 0.0, scale, no_bias if bias is None else bias)
    y = mapped(_normalized, x.dtype, *given) if weight is None else mapped(_weighted, x.dtype, *given, weight)
    return y, mean, scale


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, ...]:
    y, _, scale = layer_norm(x, shape, weight, None, 2.0**-23 if eps is None else eps, centred=False)
    return y, scale


def _normalized(x: Expr, mean: Expr, scale: Expr, bias: Expr) -> Expr:
    return fma(x - mean, scale, bias)


def _weighted(x: Expr, mean: Expr, scale: Expr, bias: Expr, weight: Expr) -> Expr:
    return fma((x - mean) * scale, weight, bias)
