"""Arrays that hold no data yet: Dask's, and JAX's tracers."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np


def any_lazy(arrays: Iterable[Any]) -> bool:
    dask = sys.modules.get("dask.array")
    return dask is not None and any(isinstance(array, dask.Array) for array in arrays)


def any_traced(arrays: Iterable[Any]) -> bool:
    """Whether one of JAX's transformations is looking on."""
    core = sys.modules.get("jax.core")
    return core is not None and any(isinstance(array, core.Tracer) for array in arrays)


def example_of(array: Any) -> Any:
    """An array with data, beside which a constant can be made that goes with `array`."""
    if any_lazy([array]):
        return sys.modules["dask.array.utils"].meta_from_array(array)
    return np.empty(0, array.dtype) if any_traced([array]) else array
