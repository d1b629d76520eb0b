"""Letting torch's tracers see a public call as one operator. They cannot follow it into NumPy or a kernel."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

EAGER: dict[str, Callable[..., Any]] = {}


def traceable(function: Function) -> Function:
    """For a function that torch_operators.py describes, whose first argument is an array."""
    name, first = function.__name__, function.__code__.co_varnames[0]
    EAGER[name] = function

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        torch, array = sys.modules.get("torch"), args[0] if args else kwargs.get(first)
        if torch is None:
            return function(*args, **kwargs)
        if not isinstance(array, torch.Tensor):  # dynamo would take NumPy's arrays for its own
            eager = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
            return eager(*args, **kwargs)
        if not _is_traced(torch, array):
            return function(*args, **kwargs)
        from mmaemu.ops import torch_operators

        return torch_operators.call(name, args, kwargs)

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
