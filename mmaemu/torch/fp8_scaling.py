"""Scaling a matrix into FP8 by its largest magnitudes, in the layouts that cuBLAS takes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mmaemu.library.scales import BLOCK
from mmaemu.ops.torch_operators import define


class LayerScaling(NamedTuple):
    input: str  # what shares one scale
    weight: str
    multiple: int  # to which cuBLAS needs K and N padded
    layout: str  # as recipes name it


SCALINGS = {
    "tensor": LayerScaling("tensor", "tensor", 16, "tensor"),
    "row": LayerScaling("row", "row", 16, "row"),
    "channel": LayerScaling("tensor", "row", 16, "row"),
    "block": LayerScaling("1x128", "128x128", BLOCK, "1x128,128x128"),
}


class Scaled(NamedTuple):
    """A matrix in FP8, the float32 scales that multiply it back, and what shares one scale."""

    codes: Tensor
    scale: Tensor
    group: str

    def values(self, dtype: torch.dtype) -> Tensor:
        return from_fp8(self.codes, self.scale, self.group, dtype)


def scaled(matrix: Tensor, group: str, dtype: torch.dtype, static_scale: Tensor | None = None) -> Scaled:
    if static_scale is not None:
        return Scaled(to_fp8_with(matrix, static_scale, dtype), static_scale, group)
    codes, scale = to_fp8(matrix, group, dtype)
    return Scaled(codes, scale, group)


def padded(x: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = -x.shape[0] % row_multiple, -x.shape[1] % column_multiple
    return pad(x, (0, columns, 0, rows)) if rows or columns else x


def _to_fp8(x: Tensor, group: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """FP8 values and the float32 scales that multiply them back.

    Each step is exact or one IEEE operation, so all devices agree. A quotient exceeds the format's largest value by
    a few float32 ulps at most, and so rounds to it whether or not this torch's cast saturates.
    """
    x = (x.float() if x.dtype is torch.float64 else x).contiguous()
    if not x.numel():
        codes, scale = _empty_fp8(x, group, dtype)
        return codes, scale.fill_(1)
    groups, axes = _grouped(x, group)
    if x.is_cuda:  # one launch for three; on a CPU it is many times slower
        largest = torch.linalg.vector_norm(groups, math.inf, axes, keepdim=True, dtype=torch.float32)
    else:
        largest = groups.abs().amax(axes, keepdim=True).float()
    scale = largest.clamp_min_(2.0**-50).mul_(1 / torch.finfo(dtype).max)  # two such scales have a normal product
    codes = (groups / scale).to(dtype)
    return (codes, scale) if groups is x else (codes.view(x.shape), scale.view(_scale_shape(x, group)))


def _to_fp8_with(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """With a scale that was fixed beforehand, values may be out of range. They saturate."""
    largest = torch.finfo(dtype).max
    return (x.float().contiguous() / scale).clamp_(-largest, largest).to(dtype)


def _empty_fp8(x: Tensor, group: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(_scale_shape(x, group), dtype=torch.float32)


def _grouped(x: Tensor, group: str) -> tuple[Tensor, tuple[int, ...]]:
    if group in ("tensor", "row"):
        return x, (0, 1) if group == "tensor" else (1,)
    rows, columns = _scale_shape(x, group)
    return x.view(rows, 1 if group == "1x128" else BLOCK, columns, BLOCK), (1, 3)


def _scale_shape(x: Tensor, group: str) -> tuple[int, int]:
    if group in ("tensor", "row"):
        return 1 if group == "tensor" else x.shape[0], 1
    return x.shape[0] if group == "1x128" else x.shape[0] // BLOCK, x.shape[1] // BLOCK


def _from_fp8(codes: Tensor, scale: Tensor, group: str, dtype: torch.dtype) -> Tensor:
    groups, _ = _grouped(codes.float(), group)
    return (groups * (scale if groups.dim() == 2 else scale[:, None, :, None])).to(dtype).view(codes.shape)


# As operators they are opaque to inductor, which would round differently and cannot cast FP8 on GPUs without it.
to_fp8 = define("to_fp8(Tensor x, str group, ScalarType dtype) -> (Tensor, Tensor)", _to_fp8, _empty_fp8)
to_fp8_with = define(
    "to_fp8_with(Tensor x, Tensor scale, ScalarType dtype) -> Tensor",
    _to_fp8_with,
    lambda x, scale, dtype: x.new_empty(x.shape, dtype=dtype),
)
from_fp8 = define(
    "from_fp8(Tensor codes, Tensor scale, str group, ScalarType dtype) -> Tensor",
    _from_fp8,
    lambda codes, scale, group, dtype: codes.new_empty(codes.shape, dtype=dtype),
)
