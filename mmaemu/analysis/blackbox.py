"""Calling someone else's kernel with NumPy cases, on its own terms: array kind, device, shapes, with or without c."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import BY_DTYPE, Format, as_format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arrays.host import Array, codes_of, to_numpy
from mmaemu.ops.arguments import operand_formats, positive_int
from mmaemu.ops.product import Product

Sizes = tuple[int, int, int]  # M, K, N
KINDS = ("numpy", "torch", "cupy", "jax")


@dataclass(frozen=True)
class BlackBox:
    """`fn(a, b)`, followed by c and then by both block scales where the product has them, and by any more."""

    fn: Callable[..., Any]
    out: Format
    kind: str = "numpy"
    device: Any = None
    multiple_of: Sizes = (1, 1, 1)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn must be a function of (a, b), not {type(self.fn).__name__}")
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}; got {self.kind!r}")
        if self.kind != "numpy" and self.kind not in sys.modules:
            raise ValueError(f"kind={self.kind!r} needs that library to be loaded; import {self.kind} first")
        if self.kind == "numpy" and self.device not in (None, "cpu"):
            raise ValueError(f"NumPy arrays cannot be on device {self.device!r}; pass kind='torch', 'cupy' or 'jax'")

    def rounded_up(self, sizes: Sizes) -> Sizes:
        m, k, n = (ceil_div(size, step) * step for size, step in zip(sizes, self.multiple_of, strict=True))
        return m, k, n

    def __call__(self, product: Product, *more: Array) -> Array:
        arrays = [product.a, product.b, *([] if product.c is None else [product.c]), *(product.block_scales or ())]
        arrays += more
        (m, k), n = product.a.shape, product.b.shape[1]
        try:
            returned = self.fn(*map(self._handed_over, arrays))
        except Exception as error:
            error.add_note(
                f"mmaemu called it with {len(arrays)} {self.kind} arrays, M, K, N = {m}, {k}, {n}; "
                "the option multiple_of=(M, K, N) keeps to the sizes that a kernel takes"
            )
            raise
        result = to_numpy(returned, "the kernel's result").copy()
        if (result.dtype, result.shape) != (self.out.dtype, (m, n)):
            raise WrongOutputError(
                f"the kernel returned {result.dtype.name} of shape {result.shape}, "
                f"not {self.out.dtype_name} of shape {(m, n)}"
            )
        return result

    def _handed_over(self, array: Array) -> Any:
        """A copy, so that a kernel that writes to its inputs spoils nothing."""
        kind = import_module(f"mmaemu.arrays.{self.kind}_kind").KIND
        return kind.from_codes(codes_of(array.copy()), BY_DTYPE[array.dtype.name], self._place())

    def _place(self) -> Any:
        library = sys.modules[self.kind]
        if self.kind == "torch":
            return library.device(self.device or "cpu")
        if self.kind == "cupy":
            return library.cuda.Device(self.device).id
        return self.device


class WrongOutputError(ValueError):
    """A kernel's result has another dtype or shape than was announced."""


def input_formats(in_format: Any) -> tuple[Format, Format]:
    """The formats of a and b, from one name or dtype or from a pair."""
    pair = tuple(in_format) if isinstance(in_format, tuple | list) else (in_format, in_format)
    if len(pair) != 2:
        raise ValueError(f"in_format is one format or a pair, for a and b; got {len(pair)} of them")
    return operand_formats(as_format(pair[0]).dtype, as_format(pair[1]).dtype, pair)


def as_sizes(sizes: Any, role: str) -> Sizes:
    """One number for all of M, K and N, or one each."""
    three = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes,) * 3
    if len(three) != 3:
        raise ValueError(f"{role} is one number or three, for M, K and N; got {len(three)}")
    m, k, n = (positive_int(size, role, 1 << 20) for size in three)
    return m, k, n


def resized(array: Array, shape: tuple[int, int]) -> Array:
    """Cut off, or padded with code 0."""
    result = np.zeros(shape, codes_of(array).dtype)
    shared = tuple(slice(min(sizes)) for sizes in zip(shape, array.shape, strict=True))
    result[shared] = codes_of(array)[shared]
    return result.view(array.dtype)
