"""The library calls of an FP8 layer: one in its forward pass, and one for each gradient."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mmaemu.torch import operators
from mmaemu.torch.fp8_scaling import SCALINGS, Scaled, padded, scaled
from mmaemu.torch.options import inheriting

# The backward calls are unsplit, since no table could hold every count of tokens.
_UNSPLIT = '{"split_k": 1}'
_UNSPLIT_BY_RUNS = json.dumps({"split_k": 1, "scaling": "1x128,1x128"})  # at K = 128 the shapes also fit row scales


class Product(NamedTuple):
    """How to multiply. `options` are encoded, or None for torch's own matmul."""

    options: str | None
    fast: bool

    def of(self, x: Scaled, weight: Scaled, shape: tuple[int, int], dtype: torch.dtype, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, cut to `shape`."""
        bias = None if bias is None else bias.to(dtype)
        # torch takes no bias with a float32 result. Adding it afterwards is the same single rounding.
        fused = None if dtype is torch.float32 else bias
        if fused is not None and weight.codes.shape[0] != shape[1]:
            fused = functional.pad(fused, (0, weight.codes.shape[0] - shape[1]))
        scale = x.scale
        if (x.group, weight.group) == ("tensor", "row"):
            scale = scale.repeat(x.codes.shape[0], 1)
        call = (x.codes, weight.codes.t(), scale, weight.scale.t(), fused, None, dtype, self.fast)
        if self.options is not None:
            y = operators.scaled_mm(*call, options=self.options)
        elif x.group == "1x128":
            y = _native_block_product(x, weight, fused, dtype)
        else:
            y = torch._scaled_mm(*call)
        if y.shape != shape:  # a copy, since autograd forbids changing a view in place
            y = y[: shape[0], : shape[1]].clone(memory_format=torch.contiguous_format)
        return y + bias if bias is not None and fused is None else y

    def overridden(self, options: str) -> "Product":
        return self if self.options is None else Product(inheriting(options, self.options), self.fast)


def _native_block_product(x: Scaled, weight: Scaled, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """cuBLAS reads both scale arrays in lines padded to 4 elements, which only `functional.scaled_mm` can describe."""
    codes, kinds = padded(x.codes.view(torch.uint8), 4, 1).view(x.codes.dtype), functional.ScalingType
    by_runs = weight.group == "1x128"
    return functional.scaled_mm(
        codes,
        weight.codes.t(),
        padded(x.scale.t(), 1, 4).contiguous().t(),
        kinds.BlockWise1x128,
        (weight.scale.t().contiguous() if by_runs else padded(weight.scale, 1, 4)).t(),
        kinds.BlockWise1x128 if by_runs else kinds.BlockWise128x128,
        bias=bias,
        output_dtype=dtype,
    )


class Fp8Backward(torch.autograd.Function):
    """Gives `multiply()` the gradients of `x @ weight.T + bias`, from FP8 calls. `weight` is None if it is frozen."""

    @staticmethod
    def forward(
        ctx: Any,
        multiply: Callable[[], Tensor],
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        scaled_weight: Scaled,
        product: Product,
        scaling: str,
        gradient_dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight, *scaled_weight[:2])
        ctx.product, ctx.scaling, ctx.gradient_dtype, ctx.k = product, scaling, gradient_dtype, x.shape[1]
        return multiply()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, codes, scale = ctx.saved_tensors
        group, weight_group, multiple, _ = SCALINGS[ctx.scaling]
        (tokens, n), dtype = gradient.shape, gradient.dtype
        to_x = to_weight = to_bias = None
        if ctx.needs_input_grad[1]:
            left = scaled(padded(gradient, 1, multiple), group, ctx.gradient_dtype)
            right = _transposed(Scaled(codes, scale, weight_group), weight, multiple)
            to_x = ctx.product.overridden(_UNSPLIT).of(left, right, (tokens, ctx.k), dtype, None)
        if ctx.needs_input_grad[2]:
            left = scaled(padded(gradient.t(), 1, multiple), group, ctx.gradient_dtype)
            right = scaled(padded(x.t(), multiple, multiple), group, codes.dtype)
            product = ctx.product.overridden(_UNSPLIT_BY_RUNS if group == "1x128" else _UNSPLIT)
            to_weight = product.of(left, right, (n, ctx.k), dtype, None)
        if ctx.needs_input_grad[3]:
            to_bias = gradient.sum(0)
        return None, to_x, to_weight, to_bias, None, None, None, None


def _transposed(weight: Scaled, wide: Tensor | None, multiple: int) -> Scaled:
    """A row's scale would vary along the sum, so row-wise weights are scaled again, by columns."""
    if weight.group != "row":
        codes = weight.codes.view(torch.uint8).t().contiguous()  # inductor cannot copy FP8 on GPUs without it
        return Scaled(codes.view(weight.codes.dtype), weight.scale.t().contiguous(), weight.group)
    values = weight.values(torch.float32) if wide is None else padded(wide, multiple, multiple)
    return scaled(values.t(), "row", weight.codes.dtype)


class StraightThrough(torch.autograd.Function):
    """Gives `multiply()` the gradients of `x @ weight.T + bias` at the quantised operands, from ordinary matmuls."""

    @staticmethod
    def forward(
        ctx: Any,
        multiply: Callable[[], Tensor],
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        scaled_x: Scaled,
        scaled_weight: Scaled,
    ) -> Tensor:
        ctx.save_for_backward(*scaled_x[:2], *scaled_weight[:2])
        ctx.groups, ctx.k = (scaled_x.group, scaled_weight.group), x.shape[1]
        return multiply()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_codes, x_scale, weight_codes, weight_scale = ctx.saved_tensors
        to_x = to_weight = to_bias = None
        if ctx.needs_input_grad[1]:
            weight = Scaled(weight_codes, weight_scale, ctx.groups[1]).values(gradient.dtype)
            to_x = gradient @ weight[: gradient.shape[1], : ctx.k]
        if ctx.needs_input_grad[2]:
            to_weight = gradient.t() @ Scaled(x_codes, x_scale, ctx.groups[0]).values(gradient.dtype)[:, : ctx.k]
        if ctx.needs_input_grad[3]:
            to_bias = gradient.sum(0)
        return None, to_x, to_weight, to_bias, None, None
