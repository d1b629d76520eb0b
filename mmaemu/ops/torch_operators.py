"""The public calls as torch operators. Importing this imports torch.

Each takes a call's tensors as a list, and the rest of the call as text, which a saved graph can hold.
"""

import inspect
import json
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmaemu.arithmetic.formats import Format, as_format, dtype_name
from mmaemu.arrays.torch_kind import torch_dtype
from mmaemu.ops import torch_gradients
from mmaemu.ops.arguments import accumulator_format, operand_formats
from mmaemu.ops.quantize_blocks import BLOCK_FORMATS, Blocks
from mmaemu.ops.tracing import DIFFERENTIABLE, EAGER

LIBRARY = torch.library.Library("mmaemu", "DEF")  # type: ignore[no-untyped-call]
_keys: dict[Any, str] = {}
_objects: dict[str, Any] = {}


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an operator for every device. `torch.library.custom_op` would cost several times as much a call."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"mmaemu::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.mmaemu, name).default


def to_text(value: Any) -> str:
    return json.dumps(value, default=_spelled)


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_looked_up)


def _spelled(value: Any) -> Any:
    """An object of the user's gets a random key, so that a graph from another process never picks up the wrong one."""
    if isinstance(value, torch.dtype | np.dtype | type):
        return dtype_name(value)
    if isinstance(value, np.generic):
        return value.item()
    key = _keys.setdefault(value, uuid.uuid4().hex)
    _objects[key] = value
    return {"object": key}


def _looked_up(fields: dict[str, Any]) -> Any:
    if "object" in fields and fields["object"] not in _objects:
        raise ValueError("this graph names a Preset, Recipe or SplitTable of another process; trace it again here")
    return _objects[fields["object"]] if "object" in fields else fields


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this function, and takes the text for a constant."""
    tensors: list[Tensor] = []
    leaves: list[Any] = []
    outline = [
        _outline(args, tensors, leaves),
        {key: _outline(value, tensors, leaves) for key, value in kwargs.items()},
    ]
    results = _apply(name, tensors, _call_to_text(outline, *leaves))
    return Blocks(*results) if name == "quantize_blocks" else results[0]


def _apply(name: str, tensors: list[Tensor], text: str) -> Any:
    """Only a call that may need gradients pays for autograd's wrapper. Under `vmap` a tensor does not show that."""
    if name in DIFFERENTIABLE and (torch.is_grad_enabled() or torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
        transformed = torch._C._are_functorch_transforms_active()
        if transformed and not torch.compiler.is_dynamo_compiling() and _under_func_grad():
            return [torch_gradients.call(name, (), _arguments(name, tensors, text).arguments)]
        if transformed or any(each.requires_grad for each in tensors):
            return _WITH_GRADIENTS[name](tensors, text)
    return _OPERATORS[name]([each.detach() for each in tensors], text)


def _under_func_grad() -> bool:
    """`torch.func.grad` takes an autograd function, but not an operator's own rule."""
    functorch = torch._C._functorch
    return any(level.key() == functorch.TransformType.Grad for level in functorch.get_interpreter_stack())


def _outline(value: Any, tensors: list[Tensor], leaves: list[Any]) -> Any:
    """`value` with each tensor as its index, and anything else as its index counted from -1 down."""
    if isinstance(value, tuple | list):
        return [_outline(each, tensors, leaves) for each in value]
    if isinstance(value, Tensor):
        tensors.append(value)
        return len(tensors) - 1
    leaves.append(_as_constant(value))
    return -len(leaves)


def _as_constant(value: Any) -> Any:
    """Dynamo makes a symbol of a number that has changed between calls. This asks for a graph for each value."""
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _call_to_text(outline: Any, *leaves: Any) -> str:
    return to_text([outline, leaves])


def _arguments(name: str, tensors: list[Any], text: str) -> inspect.BoundArguments:
    (args, kwargs), leaves = from_text(text)

    def filled(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(filled, item))
        return tensors[item] if item >= 0 else leaves[-1 - item]

    bound = inspect.signature(EAGER[name]).bind(*filled(args), **{key: filled(item) for key, item in kwargs.items()})
    bound.apply_defaults()
    return bound


def _compute(name: str, describe: Callable[..., list[Tensor]], tensors: list[Tensor], text: str) -> list[Tensor]:
    """The results take the very strides that the compiler was promised."""
    bound = _arguments(name, tensors, text)
    computed = EAGER[name](*bound.args, **bound.kwargs)
    results = list(computed) if isinstance(computed, tuple) else [computed]
    return [
        result if (result.stride(), result.storage_offset()) == (promised.stride(), 0) else promised.copy_(result)
        for result, promised in zip(results, describe(**bound.arguments), strict=True)
    ]


def _describe(name: str, describe: Callable[..., list[Tensor]], tensors: list[Tensor], text: str) -> list[Tensor]:
    return describe(**_arguments(name, tensors, text).arguments)


def _product(a: Tensor, b: Tensor, fmt: Format, *stacks: Tensor) -> list[Tensor]:
    batch = torch.broadcast_shapes(*(each.shape[:-2] for each in (a, b, *stacks)))  # type: ignore[no-untyped-call]
    return [a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=torch_dtype(fmt))]


def _matmul(a: Tensor, b: Tensor, acc_dtype: Any, block_scales: Any, **others: Any) -> list[Tensor]:
    return _product(a, b, accumulator_format(acc_dtype), *(block_scales or ()))


def _library_call(a: Tensor, b: Tensor, out_dtype: Any, in_format: Any, **others: Any) -> list[Tensor]:
    fmt = operand_formats(a.dtype, b.dtype, in_format)[0] if out_dtype is None else as_format(out_dtype)
    return _product(a, b, fmt)


def _attention(q: Tensor, v: Tensor, **others: Any) -> list[Tensor]:
    return [q.new_empty((*q.shape[:-1], *v.shape[-1:]))]


def _quantize(x: Tensor, dtype: Any, **others: Any) -> list[Tensor]:
    return [torch.empty_like(x, dtype=torch_dtype(as_format(dtype)))]


def _quantize_blocks(x: Tensor, block_format: str, axis: int, **others: Any) -> list[Tensor]:
    if block_format.lower() not in BLOCK_FORMATS:
        raise ValueError(f"unknown block format {block_format!r}; choose from {', '.join(BLOCK_FORMATS)}")
    target, counts = BLOCK_FORMATS[block_format.lower()], list(x.shape)
    counts[axis] = (counts[axis] + target.block - 1) // target.block
    return [
        x.new_empty(x.shape, dtype=torch_dtype(target.element)),
        x.new_empty(counts, dtype=torch_dtype(target.scale)),
    ]


def _each_member(operator: Any, info: Any, axes: Any, tensors: list[Tensor], text: str) -> tuple[Any, Any]:
    """Under `vmap` each member is a call of its own, with that call's splits."""
    pairs = list(zip(tensors, axes[0], strict=True))
    members = ([x if axis is None else x.select(axis, i) for x, axis in pairs] for i in range(info.batch_size))
    results = [torch.stack(parts) for parts in zip(*(operator(member, text) for member in members), strict=True)]
    return results, [0] * len(results)


def _define_call(name: str, describe: Callable[..., list[Tensor]], operator_name: str | None = None) -> Any:
    schema = f"{operator_name or name}(Tensor[] tensors, str call) -> Tensor[]"
    operator = define(schema, partial(_compute, name, describe), partial(_describe, name, describe))
    torch.library.register_vmap(operator, partial(_each_member, operator), lib=LIBRARY)
    return operator


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: Any) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.text = inputs[1]


def _backward(name: str, ctx: Any, gradient: list[Tensor]) -> tuple[list[Tensor | None], None]:
    tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[0]
    places, options = torch_gradients.operands_of(name, _arguments(name, list(range(len(tensors))), ctx.text).arguments)
    operands = [None if place is None else tensors[place] for place in places]
    wanted = [place is not None and needed[place] for place in places]
    by_place = dict(zip(places, torch_gradients.gradients(name, operands, wanted, options, gradient[0]), strict=True))
    return [by_place.get(place) for place in range(len(tensors))], None


def _define_differentiable(name: str, describe: Callable[..., list[Tensor]]) -> Any:
    operator = _define_call(name, describe, f"differentiable_{name}")
    torch.library.register_autograd(operator, partial(_backward, name), setup_context=_save, lib=LIBRARY)
    return operator


_WITH_GRADIENTS = {
    "matmul": _define_differentiable("matmul", _matmul),
    "mm": _define_differentiable("mm", _library_call),
}
_OPERATORS = {
    "matmul": _define_call("matmul", _matmul),
    "mm": _define_call("mm", _library_call),
    "gemm": _define_call("gemm", _library_call),
    "attention": _define_call("attention", _attention),
    "scaled_mm": _define_call("scaled_mm", _library_call, "scaled_matmul"),  # mmaemu::scaled_mm has aten's schema
    "quantize": _define_call("quantize", _quantize),
    "quantize_blocks": _define_call("quantize_blocks", _quantize_blocks),
}
