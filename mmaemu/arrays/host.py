"""A caller's arrays as NumPy arrays on the host, and comparing their bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import BY_DTYPE, Codes, dtype_name
from mmaemu.arrays import kind_of

Array = NDArray[Any]


def to_numpy(array: Any, role: str) -> Array:
    """The same bits under the same dtype, without a copy where they already live on the host."""
    kind = kind_of(array, role)
    name = dtype_name(array.dtype)
    if name not in BY_DTYPE and not name.startswith("uint"):
        raise TypeError(f"{role} has dtype {name}; pass floating-point values, or unsigned integers as raw codes")
    return kind.to_codes(array).view(BY_DTYPE[name].dtype if name in BY_DTYPE else name)


def codes_of(array: Array) -> Codes:
    return array.view(f"u{array.itemsize}")


def differs(x: Array, y: Array) -> NDArray[np.bool_]:
    """Where the bits differ, other than in the payload of a NaN."""
    unequal = codes_of(x) != codes_of(y)
    with np.errstate(invalid="ignore"):
        return unequal & ~(np.isnan(x) & np.isnan(y)) if unequal.any() else unequal
