"""The gradients of `matmul` and `mm` on torch tensors. Importing this imports torch."""

import inspect
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmaemu.arithmetic.formats import Format, as_format
from mmaemu.arrays.torch_kind import torch_dtype
from mmaemu.ops.arguments import operand_formats
from mmaemu.ops.tracing import EAGER, PUBLIC

Gradients = list[Tensor | None]
_ADDEND = {"matmul": "c", "mm": "bias"}
_signature = cache(inspect.signature)


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    bound = _signature(EAGER[name]).bind(*args, **kwargs)
    bound.apply_defaults()
    operands, options = operands_of(name, bound.arguments)
    return _Product.apply(name, options, *operands)  # type: ignore[no-untyped-call]


def operands_of(name: str, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """a, b, the addend and any block scales; and the other arguments."""
    options = dict(arguments)
    operands = [options.pop(role) for role in ("a", "b", _ADDEND[name])]
    if isinstance(options.get("block_scales"), tuple | list):
        operands += options.pop("block_scales")
    return operands, options


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, options: dict[str, Any], *operands: Any) -> Tensor:
        scales = {"block_scales": operands[3:]} if operands[3:] else {}
        return PUBLIC[name](*operands[:3], **options, **scales).detach()  # a view could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        name, options = ctx.call
        return None, None, *gradients(name, ctx.saved_tensors, ctx.needs_input_grad[2:], options, gradient)


def gradients(
    name: str, operands: Sequence[Any], wanted: Sequence[bool], options: dict[str, Any], gradient: Tensor
) -> Gradients:
    """For each of `operands_of` that is wanted."""
    a, b, addend, *scales = operands
    to_addend = gradient.sum_to_size(addend.shape) if wanted[2] else None
    if column := b.dim() == 1:
        b, gradient = b[:, None], gradient[..., None]
        scales[1:] = (scale[:, None] if scale.dim() == 1 else scale for scale in scales[1:])
    if a.dim() == 1:
        a, gradient = a[None], gradient[..., None, :]
    if name == "mm":
        a, b = map(_values, (a, b), operand_formats(a.dtype, b.dtype, options["in_format"]))
        gradient = gradient.to(a.dtype)
        found = _library_gradients(a, b, (wanted[0] and not column, wanted[1]), options, gradient)
        if wanted[0] and column:  # torch takes an outer product without cuBLAS
            found[0] = gradient * b.mT
    else:
        found = _instruction_gradients([a, b, *scales], [*wanted[:2], *wanted[3:]], options, gradient)
    found.insert(2, to_addend)
    return [None if to is None else to.reshape(x.shape).to(x.dtype) for to, x in zip(found, operands, strict=True)]


def _library_gradients(a: Tensor, b: Tensor, wanted: Sequence[bool], options: dict[str, Any], g: Tensor) -> Gradients:
    """The calls that torch makes. It folds a stack into one matrix, and gives a gradient its operand's layout."""
    mm = partial(PUBLIC["mm"], **{key: options[key] for key in ("preset", "recipe", "split_k", "in_format", "backend")})
    if layout := options["layout"]:
        a, b = (x.contiguous() if held == "n" else x.mT.contiguous().mT for x, held in zip((a, b), layout, strict=True))
    if a.dim() == 2 and b.dim() > 2 and wanted[0]:
        to_b, to_a = _library_gradients(b.mT, a.mT, (wanted[1], True), options | {"layout": None}, g.mT)
        return [None if to is None else to.reshape(x.mT.shape).mT for to, x in ((to_a, a), (to_b, b))]
    if b.dim() > 2:
        return [
            mm(g, b.mT).sum_to_size(a.shape) if wanted[0] else None,
            mm(a.mT.expand(*g.shape[:-2], -1, -1), g).sum_to_size(b.shape) if wanted[1] else None,
        ]
    a, g = a.flatten(0, -2), g.flatten(0, -2)
    found: Gradients = [None, None]
    if wanted[0]:
        found[0] = mm(b, g.t()).t() if a.stride() == (1, a.shape[0]) else mm(g, b.t())
    if wanted[1]:
        found[1] = mm(g.t(), a).t() if b.stride() == (1, b.shape[0]) else mm(a.t(), g)
    return found


def _instruction_gradients(tensors: list[Tensor], wanted: list[bool], options: dict[str, Any], g: Tensor) -> Gradients:
    """One chain of the same instruction where the gradient has its operands' format, and ordinary matmuls otherwise."""
    if not any(wanted):
        return [None] * len(tensors)
    a, b, *scales = tensors
    formats = operand_formats(a.dtype, b.dtype, options["in_format"])
    multiply: Any = torch.matmul
    if g.dtype is torch.float16 and all(fmt == as_format(g.dtype) for fmt in formats):
        multiply = partial(PUBLIC["matmul"], **{key: options[key] for key in ("preset", "acc_dtype", "backend")})
    elif g.dtype is not torch.float64:
        g = g.float()
    a, b = (_values(x, fmt).to(g.dtype) for x, fmt in zip((a, b), formats, strict=True))
    if not scales:
        return [
            multiply(g, b.mT).sum_to_size(a.shape) if wanted[0] else None,
            multiply(a.mT, g).sum_to_size(b.shape) if wanted[1] else None,
        ]
    k = a.shape[-1]
    scale_a, scale_b = (_values(x, as_format(options["scale_format"] or x.dtype)).float() for x in scales)
    block = torch.arange(k, device=a.device) // (32 if scale_a.shape[-1] == (k + 31) // 32 else 16)
    spread_a, spread_b = scale_a[..., block], scale_b[..., block, :]
    to_a, to_b = g @ (b * spread_b).mT, (a * spread_a).mT @ g
    found = [
        (to_a * spread_a).sum_to_size(a.shape),
        (to_b * spread_b).sum_to_size(b.shape),
        torch.zeros_like(scale_a).index_add(-1, block, (to_a * a).sum_to_size(spread_a.shape)),
        torch.zeros_like(scale_b).index_add(-2, block, (to_b * b).sum_to_size(spread_b.shape)),
    ]
    return [to if is_wanted else None for to, is_wanted in zip(found, wanted, strict=True)]


def _values(x: Tensor, fmt: Format) -> Tensor:
    if x.dtype is torch.float4_e2m1fn_x2:
        raise TypeError("matmul has no gradients beside packed FP4; pass one code a byte, with in_format='e2m1'")
    if x.is_floating_point():
        return x
    if fmt.size == 1:
        return torch.tensor(fmt.decode(np.arange(256, dtype=np.uint8)), device=x.device)[x.long()]
    return x.view(torch_dtype(fmt))
