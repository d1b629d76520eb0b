"""Operators that choose a device's kernel above the dispatch mode, and so have to be caught whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmaemu.errors import NotReproducibleError
from mmaemu.runtime.once import once
from mmaemu.torch.blocks import active_run
from mmaemu.torch.exact import conversions, reductions

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    from mmaemu.torch.attention import scaled_dot_product_attention

    run = active_run()
    assert run is not None
    run.calls["scaled_dot_product_attention"] += 1
    return scaled_dot_product_attention(*args, **kwargs, preset=run.options["preset"], backend=run.options["backend"])


def _softmax(name: str, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A card reads float16 as it is for a float32 result, in another order than after a conversion."""
    run, half_to_float = active_run(), _is_half_to_float(x, dim, dtype)
    assert run is not None
    run.calls[name] += 1
    source = x if half_to_float else conversions.cast(x, dtype or x.dtype)
    return reductions.softmax(source, dim, half_to_float, log=name == "_log_softmax")


def _is_half_to_float(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> bool:
    return x.dtype == torch.float16 and dtype == torch.float32


WHOLE: dict[Any, Callable[..., Tensor]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.softmax.int: partial(_softmax, "_softmax"),
    aten.log_softmax.int: partial(_softmax, "_log_softmax"),
}


@once
def install() -> torch.library.Library:
    """Kernels in the place of torch's own choosers. They stay for good, like those of the matmuls."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for operator, key, is_needed in (
        (aten.scaled_dot_product_attention.default, "AutogradCPU", None),
        (aten.scaled_dot_product_attention.default, "AutogradCUDA", None),
        (aten._fused_rms_norm.default, "AutogradCPU", None),
        (aten.softmax.int, "AutogradCPU", _is_half_to_float),
        (aten.log_softmax.int, "AutogradCPU", _is_half_to_float),
    ):
        library.impl(operator, partial(_catch, operator, is_needed), key)  # type: ignore[no-untyped-call]
    return library


def _catch(operator: Any, is_needed: Callable[..., bool] | None, *args: Any, **kwargs: Any) -> Any:
    run = active_run()
    if run is None or run.ops != "all" or (is_needed and not is_needed(*args)):
        return operator._op_dk(_COMPOSITE, *args, **kwargs)
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in args):
        return _ForwardOnly.apply(operator, kwargs, *args)  # type: ignore[no-untyped-call]
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args, **kwargs)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Any, kwargs: dict[str, Any], *args: Any) -> Any:
        ctx.operator = operator
        return operator(*args, **kwargs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotReproducibleError(f"ops='all' cannot reproduce the backward pass of {ctx.operator}; use ops='matmul'")
