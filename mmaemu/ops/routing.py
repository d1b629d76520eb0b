"""Whether a product is computed now, or joins a Dask graph or a JAX program."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mmaemu.arrays.deferred import any_lazy, any_traced
from mmaemu.dispatch import execute
from mmaemu.ops.arguments import Description, describe
from mmaemu.plans.matmul import Operands, Plan


class Route(NamedTuple):
    describe: Callable[[Any, str], Description]
    execute: Callable[[Plan, Operands[Any], str], Any]


def _execute_or_trace(plan: Plan, operands: Operands[Any], backend: str) -> Any:
    if not any_traced(operands):
        return execute(plan, operands, backend)
    from mmaemu.ops.jax_tracers import multiply_traced

    return multiply_traced(plan, operands, backend)


_NOW = Route(describe, _execute_or_trace)


def route(operands: Operands[Any]) -> Route:
    if not any_lazy(operands):
        return _NOW
    from mmaemu.ops import dask_arrays

    return Route(dask_arrays.describe_lazy, dask_arrays.multiply_lazily)
