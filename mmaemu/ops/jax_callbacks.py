"""Running our calls on XLA's own buffers, in the middle of a compiled JAX function."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from mmaemu.arithmetic.formats import Format
from mmaemu.plans.matmul import Shape

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def staged(compute: Callable[..., Any], arrays: Sequence[Any], shape: Shape, out: Format, vmap_method: str) -> Any:
    """`compute(shape, *codes)` as a JAX operation. Under `vmap`, the arrays and the shape gain leading axes.

    It is shown NumPy arrays on a CPU and `DeviceArray`s on a GPU, all of the result's rank, and waits for nothing.
    """

    def callback(context: Any, result: Any, *buffers: Any) -> None:
        kind, device = result.__dlpack_device__()
        if not prod(result.shape):
            return
        if kind == _DLPACK_CPU:
            codes = compute(result.shape, *(None if each is None else np.asarray(each) for each in buffers))
            np.asarray(result)[...] = codes.view(out.code_dtype)
        elif kind == _DLPACK_CUDA:
            _on_gpu(compute, result, buffers, device, context.stream)
        else:
            raise TypeError("under jax.jit, mmaemu runs on CPUs and NVIDIA GPUs; move the arrays to one of those")

    codes = [None if array is None else _codes(jnp.asarray(array), len(shape)) for array in arrays]
    described = jax.ShapeDtypeStruct(shape, out.code_dtype)  # type: ignore[no-untyped-call]
    result = buffer_callback(callback, described, vmap_method=vmap_method)(*codes)
    if out.bits == 6 or (out.bits == 4 and jax.default_backend() != "cpu"):  # as outside jit, these stay codes
        return result
    return jax.lax.bitcast_convert_type(result.astype(jnp.uint4) if out.bits == 4 else result, out.dtype)


def _codes(array: Any, rank: int) -> Any:
    """Unsigned integers of at least a byte, which is all that a buffer can show."""
    codes = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(array.dtype)}"))
    return codes.astype(f"u{array.dtype.itemsize}")[(None,) * (rank - array.ndim)]


class _Borrowed(NamedTuple):
    """Stands for a `DeviceArray`'s memory, which XLA frees."""

    address: int
    place: Any


def _on_gpu(compute: Callable[..., Any], result: Any, buffers: Sequence[Any], device: int, stream: int) -> None:
    from mmaemu.cuda import memory
    from mmaemu.cuda.driver import bindings, check, on_device

    def borrowed(buffer: Any) -> Any:
        held: Any = _Borrowed(buffer.__cuda_array_interface__["data"][0], memory.Place(device, stream))
        strides = tuple(prod(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape)))
        return memory.DeviceArray(held, np.dtype(buffer.dtype), tuple(buffer.shape), strides)

    with on_device(device):
        ours = compute(result.shape, *(None if each is None else borrowed(each) for each in buffers))
        size = prod(result.shape) * ours.dtype.itemsize
        check(bindings().cuMemcpyDtoDAsync(borrowed(result).memory.address, ours.memory.address, size, stream))
