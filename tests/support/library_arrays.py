"""Operands for the interface tests, in each array library and memory layout."""

import numpy as np
import pytest

from mmaemu.arithmetic.formats import as_format
from mmaemu.arrays import kind_of

HOST_KINDS = ["numpy", "torch", "jax"]
GPU_KINDS = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("torch-cuda", "cupy", "jax-cuda")]
ALL_KINDS = [*HOST_KINDS, *GPU_KINDS]


def values(shape, fmt="e4m3", seed=0):
    """Finite values whose magnitudes vary enough for the order of additions to show."""
    fmt = as_format(fmt)
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 5, shape)
    return np.asarray(np.clip(x, -fmt.largest, fmt.largest), np.float32).astype(fmt.dtype)


def scales(shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(0.01, 2, shape), np.float32)


def block_scales(shape, fmt="e8m0", seed=0):
    low, high = (120, 135) if fmt == "e8m0" else (30, 80)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, np.uint8).view(as_format(fmt).dtype)


def held_in(kind, array):
    """The same bits in another library. Formats that it lacks become raw codes."""
    if kind == "numpy" or not isinstance(array, np.ndarray):
        return array
    library, _, device = kind.partition("-")
    module = pytest.importorskip(library)
    if library == "jax":
        narrow = device and array.dtype.name.startswith(("float4", "float6"))
        return module.device_put(array.view(np.uint8) if narrow else array, module.devices(device or "cpu")[0])
    like = module.empty(1, device=device or "cpu") if library == "torch" else module.empty(1)
    fmt = as_format("e4m3" if array.dtype == np.uint8 else array.dtype)
    adapter = kind_of(like)
    result = adapter.from_codes(array.view(fmt.code_dtype).copy(order="K"), fmt, adapter.place(like))
    return result.view(module.uint8) if array.dtype == np.uint8 else result


def codes_of(array):
    return kind_of(array).to_codes(array)


def assert_same_home(result, operand):
    assert kind_of(result) is kind_of(operand)
    assert kind_of(result).place(result) == kind_of(operand).place(operand)


def _column_major(x):
    return np.array(x, order="F")


def _reversed(x):
    return np.flip(np.flip(x).copy()) if x.ndim else x


def _spaced(x):
    return np.stack([x, np.ones_like(x), np.ones_like(x)], axis=-1)[..., 0]


def _unaligned(x):
    return np.ndarray(x.shape, x.dtype, bytearray(b"\0" + x.tobytes()), offset=1)


def _read_only(x):
    return np.broadcast_to(x, x.shape)


LAYOUTS = {layout.__name__[1:]: layout for layout in (_column_major, _reversed, _spaced, _unaligned, _read_only)}
