"""Reads and writes through indices. A card's threads race wherever two of them reach one element."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmaemu.torch.exact import pointwise
from mmaemu.torch.exact.refusal import Refusal
from mmaemu.torch.exact.scalars import codes

aten = torch.ops.aten


def index_put_(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate:
        _require_integers(x)
        return aten.index_put_(x, indices, values, True)
    aten.index_put_(x, indices, values)
    if values.numel() > 1:
        _require_kept(aten.index(x, indices), values)
    return x


def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _require_kept(x.index_copy_(dim, index, source).index_select(dim, index), source)
    return x


def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor | None:
    """As integers, like `scatter_`, since a CPU passes 16-bit floats through float32 and changes their NaNs."""
    return codes(x).gather(dim, index).view(x.dtype) if x.is_floating_point() else None


def scatter_(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str | None = None) -> Tensor:
    if reduce:
        _require_integers(x)
        return aten.scatter_(x, dim, index, source, reduce=reduce)
    if not isinstance(source, Tensor):
        codes(x).scatter_(dim, index, codes(x.new_full((), source)).item())
        return x
    if source.dtype != x.dtype:
        raise RuntimeError(f"scatter needs a source of the tensor's dtype, {x.dtype}")
    stored = codes(x).scatter_(dim, index, codes(source))
    if index.numel() > 1:
        _require_kept(stored.gather(dim, index), source[tuple(map(slice, index.shape))])
    return x


def index_add_(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """Atomic additions. Those of float32 drop subnormals, and those of 16 bits also add +0 to a neighbour."""
    if not (x.is_floating_point() or x.is_complex()):
        return x.index_add_(dim, index, source, alpha=alpha)
    if alpha != 1 or torch.unique(index).numel() < index.numel():
        raise Refusal("it is known only for alpha=1 and indices that do not repeat", "add each group with its own call")
    before = x.index_select(dim, index)
    if source.dtype != x.dtype or source.shape != before.shape:
        raise RuntimeError(f"index_add needs a {x.dtype} source of shape {list(before.shape)}")
    after = pointwise.add(before, source)
    assert after is not None
    if x.dtype == torch.float32:
        unsure = any(((each != 0) & (each.abs() < 2.0**-126)).any() for each in (before, source, after))
    else:
        unsure = bool((x.isnan() | ((x == 0) & x.signbit())).any())
    if unsure:
        raise Refusal("the card's atomic additions may change its subnormals, -0 or NaN", "use x[index] += source")
    return x.index_copy_(dim, index.long(), after)


def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Whole numbers only, as when a mixture of experts counts its tokens."""
    whole = x.dtype in (torch.int32, torch.int64) or (x.dtype == torch.float32 and bool((x == x.floor()).all()))
    if not whole or min % 1 or max % 1 or not 0 <= min < max < (1 << 24) / bins or x.numel() >= 1 << 24:
        raise Refusal("it is known only for whole numbers in a small given range")
    counted = x[(x >= min) & (x <= max)].long()
    return ((counted - int(min)) * bins // int(max - min)).clamp(max=bins - 1).bincount(minlength=bins).to(x.dtype)


def _require_integers(x: Tensor) -> None:
    if x.is_floating_point() or x.is_complex():
        raise Refusal("the card adds floats that share an index in no fixed order", "gather the terms and use sum")


def _require_kept(stored: Tensor, values: Tensor) -> None:
    if not (codes(stored) == codes(values.to(stored.device))).all():
        raise Refusal("different values go to one index, and the card keeps any of them", "remove the repeated indices")
