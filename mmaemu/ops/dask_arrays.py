"""Matrix products and `quantize` on Dask arrays. Imported only once a caller has passed one.

Outputs are independent, so chunks over the batch, M and N change no bit. K is never cut: its order is the result.
"""

# mypy: allow-untyped-calls

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import isnan, prod
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.utils import parse_bytes

from mmaemu.arithmetic.formats import E5M2
from mmaemu.arrays import common_home
from mmaemu.arrays.deferred import example_of
from mmaemu.dispatch import execute, long_name
from mmaemu.ops.arguments import describe, require_broadcast
from mmaemu.plans.matmul import Operands, Plan

# Each operand's last two axes. An axis along K has a letter of its own, since scales are shorter there than values.
_AXES = {"a": "mk", "b": "ln", "c": "mn", "block_a": "mp", "block_b": "qn"}
_AXES |= {"scale_a": "mr", "scale_b": "sn", "bias": "mn", "scale_result": "mn"}


def as_dask(operands: Operands[Any]) -> Operands[Any]:
    """Wrap the arrays that are not lazy yet."""
    named = [(role, array) for role, array in operands._asdict().items() if array is not None]
    kind, _ = common_home((role, example_of(array)) for role, array in named)
    if kind.name not in ("NumPy", "CuPy"):
        raise TypeError(f"Dask holds NumPy or CuPy chunks, not {kind.name} arrays; convert them first")
    for role, array in named:
        describe_lazy(array, role)
    return operands._replace(**{role: da.asanyarray(array) for role, array in named})


def describe_lazy(array: Any, role: str) -> Any:
    if _is_lazy(array) and any(isnan(size) for size in array.shape):
        raise ValueError(f"{role} has chunks of unknown size; call its .compute_chunk_sizes() first")
    return describe(example_of(array), role)[0], array.shape


def multiply_lazily(plan: Plan, operands: Operands[Any], backend: str) -> Any:
    """A graph that runs the plan on each chunk of the result, so that every chunk has the whole call's order."""
    long_name(backend, plan.preset)
    plan, operands = _with_unshared_scales(plan, as_dask(operands))
    meta = meta_from_array(operands.a, ndim=len(plan.shape), dtype=plan.out.dtype)
    if prod(plan.shape) == 0:
        return da.from_array(meta.reshape(plan.shape), chunks=-1)
    batch = tuple(f"batch {axis}" for axis in range(len(plan.batch)))
    present = {role: array for role, array in operands._asdict().items() if array is not None}
    pairs: list[Any] = []
    for role, array in present.items():
        axes = (*batch, *_AXES[role])
        pairs += [
            array if _AXES[role] == "mn" or array.ndim < 2 else _whole_along_k(_portable(array), role),
            axes[len(axes) - array.ndim :],
        ]
    dtypes = {role: array.dtype for role, array in present.items()}
    task = partial(_multiply_chunks, dtypes=dtypes, plan=plan, backend=backend)
    # Dask warns when a result has many more chunks than its inputs, which is the nature of a product.
    with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        return da.blockwise(task, (*batch, "m", "n"), *pairs, token="mmaemu-matmul", meta=meta)


def quantize_lazily(x: Any, scale: Any, quantize: Callable[..., Any]) -> Any:
    """A graph that calls `quantize(chunk, scale=...)`. A first call on empty arrays checks the arguments."""
    if not getattr(scale, "ndim", 0) and not _is_lazy(scale):
        task = partial(quantize, scale=scale)
        return da.map_blocks(task, x, token="mmaemu-quantize", meta=task(meta_from_array(x)))
    x, scale = as_dask(Operands(x, scale))[:2]
    require_broadcast(scale.shape, x.shape, "scale")
    meta = quantize(meta_from_array(x), scale=meta_from_array(scale))
    axes = tuple(range(x.ndim))
    scale_axes = axes[x.ndim - scale.ndim :]
    return da.blockwise(
        lambda chunk, factors: quantize(chunk, scale=factors),
        *(axes, x, axes, scale, scale_axes),
        token="mmaemu-quantize",
        meta=meta,
    )


def _with_unshared_scales(plan: Plan, operands: Operands[Any]) -> tuple[Plan, Operands[Any]]:
    """A chunk may start within the lines that share a scale, so each line gets a copy of its own."""
    epilogue = plan.epilogue
    scale_a: Any = operands.scale_a
    scale_b: Any = operands.scale_b
    if epilogue.rows > 1:
        scale_a = da.repeat(scale_a, epilogue.rows, axis=-2)[..., : plan.m, :]
    if epilogue.columns > 1:
        scale_b = da.repeat(scale_b, epilogue.columns, axis=-1)[..., : plan.n]
    unshared = replace(plan, epilogue=replace(epilogue, rows=1, columns=1))
    return unshared, operands._replace(scale_a=scale_a, scale_b=scale_b)


def _is_lazy(array: Any) -> bool:
    return isinstance(array, da.Array)


def _portable(array: Any) -> Any:
    """Workers cannot send one another E5M2: they name a dtype by its `.str`, "<f1", which NumPy cannot read back."""
    return array.view(np.uint8) if array.dtype == E5M2.dtype else array


def _restored(chunk: Any, dtype: Any) -> Any:
    return chunk.view(dtype) if dtype == E5M2.dtype else chunk


def _whole_along_k(array: Any, role: str) -> Any:
    """Join the chunks along K, and let Dask cut the other axes finer if that would pass its limit for a chunk."""
    k_axis = array.ndim - (1 if _AXES[role].startswith("m") else 2)
    if array.numblocks[k_axis] == 1:
        return array
    joined = array.rechunk({k_axis: -1})
    if prod(joined.chunksize) * array.itemsize <= parse_bytes(dask.config.get("array.chunk-size")):
        return joined
    return array.rechunk({axis: -1 if axis == k_axis else "auto" for axis in range(array.ndim)})


def _multiply_chunks(*chunks: Any, dtypes: dict[str, Any], plan: Plan, backend: str) -> Any:
    # Dask hands over the chunks along an axis that the result lacks as a list, which here has one member.
    arrays = (chunk[0] if isinstance(chunk, list) else chunk for chunk in chunks)
    named = zip(dtypes, arrays, strict=True)
    operands = Operands(**{role: _restored(array, dtypes[role]) for role, array in named})
    batch = np.broadcast_shapes(*(array.shape[:-2] for array in operands if array is not None))
    return execute(replace(plan, batch=batch, m=operands.a.shape[-2], n=operands.b.shape[-1]), operands, backend)
