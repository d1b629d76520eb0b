"""The call that torch hands to cuBLAS for given arrays: its layouts, its alignment, and which entry point takes it."""

from itertools import pairwise
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from mmaemu.library.choices import ALIGNED, Shape

Sizes = tuple[int, ...]


class Placement(NamedTuple):
    """An array's strides, and where it starts within its allocation, modulo 16; both in bytes or in elements."""

    strides: Sizes
    offset: int
    in_bytes: bool


def placement_of(array: Any) -> Placement | None:
    """None for Dask's and JAX's arrays, which have no strides."""
    if isinstance(array, np.ndarray | np.generic):
        base = array.base
        offset = np.asarray(array).ctypes.data - base.ctypes.data if isinstance(base, np.ndarray) else 0
        return Placement(array.strides, offset % ALIGNED, True)
    if hasattr(array, "storage_offset"):  # torch
        return Placement(array.stride(), array.storage_offset() % ALIGNED, False)
    if hasattr(array, "strides"):  # CuPy
        return Placement(array.strides, array.data.ptr % ALIGNED, True)
    return None


class Operand(NamedTuple):
    """An array as torch sees it, with strides and offset in elements of `size` bytes."""

    shape: Sizes
    strides: Sizes
    offset: int
    size: int

    @classmethod
    def of(cls, shape: Sizes, placement: Placement | None, size: int, by_columns: bool = False) -> "Operand":
        if placement is None and by_columns:
            return cls.of((*shape[:-2], shape[-1], shape[-2]), None, size).transposed()
        if placement is None:
            return cls(shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), 0, size)
        unit = size if placement.in_bytes else 1
        if any(number % unit for number in (*placement.strides, placement.offset)):
            return cls.of(shape, None, size)
        return cls(shape, tuple(stride // unit for stride in placement.strides), placement.offset // unit, size)

    def copied(self) -> "Operand":
        return self.of(self.shape, None, self.size)

    def transposed(self) -> "Operand":
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def joined(self, leading: Sizes, kept: int) -> "Operand | None":
        """A view with all but the last `kept` axes broadcast to `leading` and made one; None if that takes a copy."""
        missing = len(leading) - (len(self.shape) - kept)
        own = [(1, 0)] * missing + list(zip(self.shape[:-kept], self.strides[:-kept], strict=True))
        axes = [
            (length, stride * (mine > 1)) for length, (mine, stride) in zip(leading, own, strict=True) if length > 1
        ]
        if any(outer != length * stride for (_, outer), (length, stride) in pairwise(axes)):
            return None
        stride = axes[-1][1] if axes else own[-1][1]
        return self._replace(shape=(prod(leading), *self.shape[-kept:]), strides=(stride, *self.strides[-kept:]))


class Posed(NamedTuple):
    """`odd_stride` marks what no table describes: a vector with gaps, or rows padded to a better alignment."""

    call: Shape
    layout: str
    alignment: tuple[int, int]
    odd_stride: bool


def pose(a: Operand, b: Operand, through_lt: bool, rows: int | None = None) -> Posed:
    """For two matrices, or two stacks with three axes. `rows` stands in for a's own number."""
    stacked, call = len(a.shape) == 3, Shape(rows or a.shape[-2], b.shape[-1], a.shape[-1], prod(a.shape[:-2]))
    if stacked and call.n == 1:  # a stack of single columns counts as column-major, and is not transposed
        a, b, call = b.transposed(), a.transposed(), call._replace(m=1, n=call.m)
    letters, alignments, odd = zip(*(_matrix(x, stacked, through_lt) for x in (a, b)), strict=True)
    return Posed(call, "".join(letters), alignments, any(odd))


def _matrix(x: Operand, stacked: bool, through_lt: bool) -> tuple[str, int, bool]:
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    contiguous = (columns == 1 or across == 1) and (rows == 1 or down == columns)
    by_rows, by_columns = across == 1 and down >= columns, down == 1 and across >= rows
    if (by_rows or (contiguous and not by_columns)) if stacked else (contiguous or (by_rows and not by_columns)):
        letter, lines, length, step = "n", rows, columns, down
    elif by_columns:
        letter, lines, length, step = "t", columns, rows, across
    else:
        return "n", ALIGNED, False
    if lines == 1 and not through_lt:  # torch corrects a stride that is never used, but only for plain cuBLAS
        step = length
    members = x.strides[0] if stacked and x.shape[0] > 1 else 0

    def alignment(elements: int) -> int:
        return gcd(ALIGNED, elements * x.size)

    pairs = (x.offset, 0), (step, length), (members, lines * length)  # each beside its value in a new dense array
    worse = [alignment(own) for own, dense in pairs if alignment(own) < alignment(dense)]
    return letter, min(worse, default=ALIGNED), step != length and (length == 1 or alignment(step) > alignment(length))
