"""Whether a product is computed now or joins a Dask graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mmaemu.dispatch import execute
from mmaemu.ops.arguments import Description, any_lazy, describe
from mmaemu.plans.matmul import Operands, Plan


class Route(NamedTuple):
    describe: Callable[[Any, str], Description]
    execute: Callable[[Plan, Operands[Any], str], Any]


_NOW = Route(describe, execute)


def route(operands: Operands[Any]) -> Route:
    if not any_lazy(operands):
        return _NOW
    from mmaemu.ops import dask_arrays

    return Route(dask_arrays.describe_lazy, dask_arrays.multiply_lazily)
