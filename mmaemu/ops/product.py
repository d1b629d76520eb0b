"""A caller's product as NumPy arrays on the host, from which single outputs and windows can be cut."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import Codes
from mmaemu.arrays.host import Array, to_numpy
from mmaemu.arrays.numpy_kind import stored_codes
from mmaemu.hardware.preset import Preset
from mmaemu.ops.arguments import block_scale_format, describe, hashable_formats
from mmaemu.ops.matmul import matmul, plan_matmul
from mmaemu.plans.matmul import Operands, Plan


@dataclass(frozen=True)
class Product:
    """`matmul`'s array arguments. a and b are stacks of matrices."""

    a: Array
    b: Array
    c: Array | None = None
    block_scales: tuple[Array, Array] | None = None
    in_format: Any = None

    @classmethod
    def of(
        cls, a: Any, b: Any, c: Any = None, block_scales: Any = None, in_format: Any = None, scale_format: Any = None
    ) -> "Product":
        """A vector counts as one row of a or one column of b."""
        a, b, c = _in_place(a, "a"), _in_place(b, "b"), None if c is None else to_numpy(c, "c")
        if not (a.ndim and b.ndim):
            raise ValueError("a and b need at least one dimension; reshape a scalar to [1]")
        if block_scales is not None:
            if not (isinstance(block_scales, tuple | list) and len(block_scales) == 2):
                raise TypeError("block_scales must be a pair of arrays: (scale_a, scale_b)")
            scales = [to_numpy(each, "block_scales") for each in block_scales]
            if scale_format is not None:
                dtype = block_scale_format(scales[0].dtype, scales[1].dtype, scale_format).dtype
                scales = [each.view(dtype) for each in scales]
            block_scales = _as_matrices(*scales)
        if c is not None and c.ndim:
            c = c[..., None] if b.ndim == 1 else c
            c = c[..., None, :] if a.ndim == 1 else c
        return cls(*_as_matrices(a, b), c, block_scales, hashable_formats(in_format))

    def plan(self, preset: str | Preset, acc_dtype: Any, promote_every: int | None = None, split_k: int = 1) -> Plan:
        a, b, c = describe(self.a, "a"), describe(self.b, "b"), None if self.c is None else describe(self.c, "c")
        scales = self.block_scales and (describe(self.block_scales[0], ""), describe(self.block_scales[1], ""))
        plan = plan_matmul.__wrapped__(a, b, c, scales, preset, acc_dtype, promote_every, split_k, self.in_format)
        if plan.form or plan.is_float64:
            raise ValueError("float64, and a float16 c into float32, cannot be analysed; compare with mmaemu.matmul")
        return plan

    def operands(self) -> Operands[Codes]:
        arrays = (self.a, self.b, self.c, *(self.block_scales or ()))
        return Operands(*(array if array is None else stored_codes(array) for array in arrays))  # type: ignore[arg-type]

    def compute(self, **options: Any) -> Array:
        return matmul(self.a, self.b, self.c, block_scales=self.block_scales, in_format=self.in_format, **options)

    def window(self, shape: tuple[int, ...], index: tuple[Any, ...]) -> "Product":
        """The product that gives `output[index]`, for one slice an axis; arrays of indices give [1, 1] outputs."""
        *batch, rows, columns = index

        def cut(array: Array, lines: Any) -> Array:
            picked = np.broadcast_to(array, (*shape[:-2], *array.shape[-2:]))[(*batch, lines)]
            return picked if isinstance(lines, slice) else picked[:, None]

        def both(a: Array, b: Array) -> tuple[Array, Array]:
            return cut(a, rows), cut(b.swapaxes(-1, -2), columns).swapaxes(-1, -2)

        c = None if self.c is None else np.broadcast_to(self.c, shape)[index]
        if c is not None and not isinstance(rows, slice):
            c = c[:, None, None]
        return Product(*both(self.a, self.b), c, self.block_scales and both(*self.block_scales), self.in_format)


def _in_place(operand: Any, role: str) -> Array:
    """`to_numpy`, but a NumPy array keeps its byte order and alignment, so that it is never copied."""
    if not isinstance(operand, np.ndarray):
        return to_numpy(operand, role)
    to_numpy(np.empty(0, operand.dtype), role)
    return stored_codes(operand).view(operand.dtype)


def _as_matrices(a: Array, b: Array) -> tuple[Array, Array]:
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
