"""Operators that pick or order elements. Devices differ only on ties, signed zeros and NaN."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmaemu.torch.exact.refusal import Refusal
from mmaemu.torch.exact.scalars import codes

_NETWORK = 32  # up to this many elements are sorted by a bitonic network, which is not stable; more, by their bits


def extreme(native: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """For `amax` and `amin`. Of equal zeros or NaNs, the card keeps whichever its order of comparisons leaves."""

    def handler(x: Tensor, dim: tuple[int, ...] = (), keepdim: bool = False) -> Tensor | None:
        result = native(x, dim, keepdim)
        if not x.is_floating_point() or (result.abs() > 0).all():
            return result
        tied, limits = (x == native(x, dim, True)) | x.isnan(), torch.iinfo(codes(x).dtype)
        lowest = codes(x).where(tied, limits.max).amin(dim, keepdim)
        if not torch.equal(lowest, codes(x).where(tied, limits.min).amax(dim, keepdim)):
            raise Refusal("both zeros, or unlike NaNs, tie for the result", "add 0.0 to the tensor first")
        return _unless_odd_nan(lowest.view(x.dtype))

    return handler


def extreme_with_index(native: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """For `max` and `min` along an axis. The first of equal elements wins on every device."""

    def handler(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        indices = native(x, dim, True).indices
        values = _unless_odd_nan(codes(x).gather(dim, indices).view(x.dtype))
        return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))

    return handler


def equal(x: Tensor, y: Tensor) -> bool | None:
    """On a card, a tensor equals itself even if it holds NaN."""
    return True if x.dtype == y.dtype and x.is_set_to(y) else None


def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> tuple[Tensor, ...] | None:
    if x.numel() < 2:
        return None
    rows = x.movedim(dim, -1)
    order = _order(rows, descending, bool(stable))
    return tuple(torch.empty_like(x, dtype=each.dtype).copy_(each.movedim(-1, dim)) for each in _picked(rows, order))


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...] | None:
    """Elements beyond the k-th come in the order of their indices, then the first of those equal to it. Then a sort."""
    if not x.ndim or not x.numel() or not 0 < k <= x.shape[dim]:
        return None
    rows = x.movedim(dim, -1)
    keys = _keys(rows, signed_zeros=True, signed_nans=False)
    keys = keys if largest else ~keys
    best, indices = keys.topk(min(k + 1, keys.shape[-1]))
    if sorted and not (best[..., :-1] <= best[..., 1:] + 1).any() and not rows.isnan().any():
        indices = indices[..., :k]  # no ties, not even of -0 and +0
    else:
        rank = (keys <= best[..., k - 1 : k]).to(torch.int8) + (keys < best[..., k - 1 : k])
        indices = rank.sort(stable=True).indices[..., :k]
        if sorted:
            indices = indices.gather(-1, _order(_picked(rows, indices)[0], largest, stable=False))
    return tuple(each.movedim(-1, dim).contiguous() for each in _picked(rows, indices))


def _unless_odd_nan(result: Tensor) -> Tensor:
    """A bfloat16 that passes between threads goes through float32, and comes back as the card's own NaN."""
    if result.dtype == torch.bfloat16 and (result.isnan() & (codes(result) != 0x7FFF)).any():
        raise Refusal("the result is a NaN whose bits the card may or may not keep", "add 0.0 to the tensor first")
    return result


def _picked(rows: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return codes(rows).gather(-1, indices).view(rows.dtype), indices


def _keys(x: Tensor, signed_zeros: bool, signed_nans: bool) -> Tensor:
    """Integers in the order of the values. NaN is the largest, unless it counts by its bits."""
    if not x.is_floating_point():
        return x.long()
    bits, top = codes(x).long(), torch.iinfo(codes(x).dtype).max
    keys = torch.where(bits < 0, -(bits & top) - int(signed_zeros), bits)
    return keys if signed_nans else keys.masked_fill(x.isnan(), top)


def _order(rows: Tensor, descending: bool, stable: bool) -> Tensor:
    length = rows.shape[-1]
    keys = _keys(rows, signed_zeros=False, signed_nans=length > _NETWORK)
    keys = ~keys if descending else keys
    ordered, order = keys.sort(stable=True)
    if stable or length > _NETWORK or not (ordered[..., 1:] == ordered[..., :-1]).any():
        return order
    return torch.from_numpy(_bitonic(keys.reshape(-1, length).cpu().numpy())).to(rows.device).view(rows.shape)


def _bitonic(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The order that the network leaves. It is padded with absent elements, which go last."""
    rows, length = keys.shape
    keys = np.pad(keys, ((0, 0), (0, _NETWORK - length)))
    order, row = np.tile(np.arange(_NETWORK, dtype=np.int64), (rows, 1)), np.arange(rows)[:, None]
    for first, second, reverse in _stages():
        a, b = order[:, first], order[:, second]
        swaps = (((keys[row, a] < keys[row, b]) & (a < length)) | (b >= length)) == reverse
        order[:, first], order[:, second] = np.where(swaps, b, a), np.where(swaps, a, b)
    return np.ascontiguousarray(order[:, :length])


@cache
def _stages() -> list[Any]:
    pair, stages = np.arange(_NETWORK // 2), []
    for size in (2, 4, 8, 16, 32):
        for level in range(1, size.bit_length()):
            first = 2 * pair - pair % (size >> level)
            stages.append((first, first + (size >> level), pair & size // 2 != 0))
    return stages
