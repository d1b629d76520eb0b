"""`matmul` and `quantize` on Dask arrays. Imported only once a caller has passed one.

Outputs are independent, so chunks over the batch, M and N change no bit. K is never cut: its order is the result.
"""

# mypy: allow-untyped-calls

import warnings
from collections.abc import Callable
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
from mmaemu.ops.arguments import describe, require_broadcast
from mmaemu.plans.matmul import Operands, Plan

# Each operand's last two axes. An axis along K has a letter of its own, since scales are shorter there than values.
_AXES = {"a": "mk", "b": "ln", "c": "mn", "block_a": "mp", "block_b": "qn"}


def as_dask(operands: Operands[Any]) -> Operands[Any]:
    """Wrap the arrays that are not lazy yet."""
    named = [(role, array) for role, array in operands._asdict().items() if array is not None]
    kind, _ = common_home((role, meta_from_array(array) if _is_lazy(array) else array) for role, array in named)
    if kind.name not in ("NumPy", "CuPy"):
        raise TypeError(f"Dask holds NumPy or CuPy chunks, not {kind.name} arrays; convert them first")
    for role, array in named:
        if any(isnan(size) for size in array.shape):
            raise ValueError(f"{role} has chunks of unknown size; call its .compute_chunk_sizes() first")
    return operands._replace(**{role: da.asanyarray(array) for role, array in named})


def describe_lazy(array: Any, role: str) -> Any:
    return describe(meta_from_array(array), role)[0], array.shape


def multiply_lazily(plan: Plan, operands: Operands[Any], multiply: Callable[[Operands[Any]], Any]) -> Any:
    """A graph that calls `multiply` once for each chunk of the result."""
    meta = meta_from_array(operands.a, ndim=len(plan.shape), dtype=plan.out.dtype)
    if prod(plan.shape) == 0:
        return da.from_array(meta.reshape(plan.shape), chunks=-1)
    batch = tuple(f"batch {axis}" for axis in range(len(plan.batch)))
    present = {role: array for role, array in operands._asdict().items() if array is not None}
    pairs: list[Any] = []
    for role, array in present.items():
        axes = (*batch, *_AXES[role])
        pairs += [array if role == "c" else _whole_along_k(_portable(array), role), axes[len(axes) - array.ndim :]]
    dtypes = {role: array.dtype for role, array in present.items()}
    task = partial(_multiply_chunks, dtypes=dtypes, multiply=multiply)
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


def _multiply_chunks(*chunks: Any, dtypes: dict[str, Any], multiply: Callable[[Operands[Any]], Any]) -> Any:
    # Dask hands over the chunks along an axis that the result lacks as a list, which here has one member.
    arrays = (chunk[0] if isinstance(chunk, list) else chunk for chunk in chunks)
    named = zip(dtypes, arrays, strict=True)
    return multiply(Operands(**{role: _restored(array, dtypes[role]) for role, array in named}))
