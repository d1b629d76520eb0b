"""Arrays that hold no data yet: Dask's, and JAX's tracers."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np


def any_lazy(arrays: Iterable[Any]) -> bool:
    return _any_of("dask.array", "Array", arrays)


def any_traced(arrays: Iterable[Any]) -> bool:
    """Whether one of JAX's transformations is looking on."""
    return _any_of("jax.core", "Tracer", arrays)


def example_of(array: Any) -> Any:
    """An array with data, beside which a constant can be made that goes with `array`."""
    if any_lazy([array]):
        return sys.modules["dask.array.utils"].meta_from_array(array)
    return np.empty(0, array.dtype) if any_traced([array]) else array


def _any_of(module: str, name: str, arrays: Iterable[Any]) -> bool:
    wanted = getattr(sys.modules[module], name, None) if module in sys.modules else None  # it may be half imported
    return wanted is not None and any(isinstance(array, wanted) for array in arrays)
