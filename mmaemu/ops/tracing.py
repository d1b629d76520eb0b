"""Letting torch's tracers see a public call as one operator. They cannot follow it into NumPy or a kernel."""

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
        array = args[0] if args else kwargs.get(first)
        if hasattr(array, "__torch_function__") and _is_traced(array):
            from mmaemu.ops import torch_operators

            return torch_operators.call(name, args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


def _is_traced(tensor: Any) -> bool:
    import torch

    state = torch._C
    return bool(
        torch.compiler.is_dynamo_compiling()
        or state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or (state._len_torch_function_stack() and torch._ops._len_torch_dispatch_stack_pre_dispatch())  # type: ignore[no-untyped-call]
        or (type(tensor) is not torch.Tensor and isinstance(tensor, torch._subclasses.FakeTensor))
    )
