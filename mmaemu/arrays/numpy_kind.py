"""NumPy arrays, with ml_dtypes for the narrow formats."""

from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import Codes, Format
from mmaemu.arrays.kind import Kind


class NumPyKind(Kind):
    name = "NumPy"

    def place(self, array: Any) -> str:
        return "cpu"

    def to_codes(self, array: Any) -> Codes:
        codes = stored_codes(array)
        if codes.dtype.isnative and codes.flags.aligned:
            return codes
        return np.broadcast_to(once_each(codes).astype(f"u{codes.itemsize}"), codes.shape)

    def from_codes(self, codes: Codes, fmt: Format, place: Any) -> Any:
        return codes.view(fmt.dtype)


def stored_codes(array: Any) -> Codes:
    """A view of the codes where they lie, which may be unaligned or in the other byte order."""
    if type(array) is not np.ndarray:
        if np.ma.is_masked(array):
            raise TypeError("masked elements have no bits to multiply; fill them first, with array.filled(0)")
        array = np.asarray(array)
    return array.view(f"{'=' if array.dtype.isnative else array.dtype.byteorder}u{array.itemsize}")


def once_each(codes: Codes) -> Codes:
    """A view in which every broadcast axis has length 1."""
    return codes[(*(slice(None if stride else 1) for stride in codes.strides), ...)]


KIND = NumPyKind()
