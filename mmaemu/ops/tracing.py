"""Letting torch's tracers and autograd see a public call as one operator. They cannot follow it into a backend."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

EAGER: dict[str, Callable[..., Any]] = {}
PUBLIC: dict[str, Callable[..., Any]] = {}
DIFFERENTIABLE = ("matmul", "mm")


def traceable(function: Function) -> Function:
    """For a function that torch_operators.py describes, whose first argument is an array."""
    name, first = function.__name__, function.__code__.co_varnames[0]
    EAGER[name], differentiable = function, name in DIFFERENTIABLE

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch, array = sys.modules.get("torch"), args[0] if args else kwargs.get(first)
        if torch is None or not hasattr(torch, "compiler"):  # another thread may still be importing it
            return function(*args, **kwargs)
        if not isinstance(array, torch.Tensor):  # dynamo would take NumPy's arrays for its own
            eager = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
            return eager(*args, **kwargs)
        if _is_traced(torch, array):
            from mmaemu.ops import torch_operators

            return torch_operators.call(name, args, kwargs)
        if differentiable and torch._C._any_requires_grad(*args, **kwargs) and torch.is_grad_enabled():
            from mmaemu.ops import torch_gradients

            return torch_gradients.call(name, args, kwargs)
        return function(*args, **kwargs)

    PUBLIC[name] = call
    return cast(Function, call)


def _is_traced(torch: Any, tensor: Any) -> Any:
    state = torch._C
    return (
        torch.compiler.is_dynamo_compiling()
        or state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or (state._len_torch_function_stack() and torch._ops._len_torch_dispatch_stack_pre_dispatch())
        or (type(tensor) is not torch.Tensor and isinstance(tensor, torch._subclasses.FakeTensor))
    )
