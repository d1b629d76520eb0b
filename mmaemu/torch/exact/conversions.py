"""Conversions between dtypes. Devices agree on finite values in range, and differ on the rest."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from mmaemu.arithmetic.codes import converted
from mmaemu.torch.exact.kernels import FLOATS, FORMATS, mapped
from mmaemu.torch.exact.refusal import Refusal

aten = torch.ops.aten


def cast(x: Tensor, dtype: torch.dtype, memory_format: torch.memory_format | None = None) -> Tensor:
    """`x.to(dtype)`, which on a card goes through float32."""
    if x.dtype == dtype:
        return x
    for each in (x.dtype, dtype):
        if each.is_complex or (each.is_floating_point and each not in FORMATS and each != torch.float64):
            raise Refusal(f"conversions of {each} have not been compared with the card")
    memory_format = memory_format or torch.preserve_format
    if dtype in FORMATS:
        source = x if x.dtype in FLOATS or x.dtype == torch.float8_e5m2 else x.float()
        return mapped(converted, dtype, source, like=_empty_in(memory_format))
    source = cast(x, torch.float32) if x.dtype in FORMATS else x
    if source.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        whole, limits = source.double().trunc(), torch.iinfo(dtype)
        if not ((whole >= limits.min) & (whole < float(limits.max + 1))).all():
            raise Refusal(f"some values are NaN or outside {dtype}, which each device treats its own way", "clamp them")
    return source.to(dtype, memory_format=memory_format)


def rounded(number: float, dtype: torch.dtype) -> float:
    """A Python number as an operator holds it in `dtype`."""
    return torch.tensor(number, dtype=torch.float64).float().to(dtype).item()


def to_copy(x: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    if dtype is None or dtype == x.dtype:
        return None
    result = cast(x, dtype, options.get("memory_format"))
    stays = not options or (options.get("device") in (None, x.device) and not options.get("pin_memory"))
    return result if stays else aten._to_copy(result, **options)


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return target.copy_(cast(source, target.dtype) if isinstance(source, Tensor) else source, non_blocking)


def cat(tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    dtypes = {x.dtype for x in tensors}
    if len(dtypes) < 2:
        return None
    dtype = torch.cat([torch.empty(0, dtype=each) for each in dtypes]).dtype
    return torch.cat([cast(x, dtype) for x in tensors], dim)


def stack(tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    return cat([x.unsqueeze(dim) for x in tensors], dim)


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    if x.dtype == y.dtype:
        return None
    dtype = torch.result_type(x, y)
    return torch.where(condition, cast(x, dtype), cast(y, dtype))


@cache
def _empty_in(memory_format: torch.memory_format) -> Any:
    return partial(torch.empty_like, memory_format=memory_format)
