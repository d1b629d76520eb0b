"""What Triton's FP8 `tl.dot` computes on Hopper when it cannot use `wgmma`."""

from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import E4M3, E5M2, Format
from mmaemu.arithmetic.steps import Aligned, LateAdd
from mmaemu.arrays.host import Array
from mmaemu.ops.arguments import operand_formats, product_sizes
from mmaemu.ops.product import Product

# The pairs of products are dealt to two instructions just as in FP8 mma.sync, but both chain through c.
_DEALT = LateAdd(Aligned(16, 25), passes=2)
_ORDER = np.array(_DEALT.members(0) + _DEALT.members(1))


def triton_fp16(a: Any, b: Any, in_format: Any = None) -> tuple[Array, Array]:
    """NumPy float16 operands whose `hopper` product has the bits of such a kernel.

    With BLOCK_M below 64, or max_num_imprecise_acc=0, Triton widens FP8 to fp16 and runs one chain of fp16
    instructions. Of each 32 of K, the first takes k mod 4 in {0, 1} and the second takes the rest.
    """
    product = Product.of(a, b, in_format=in_format)
    formats = operand_formats(product.a.dtype, product.b.dtype, product.in_format)
    if not widens(*formats):
        raise ValueError(f"Triton widens only e4m3 and e5m2, not {formats[0]} x {formats[1]}; use matmul directly")
    *_, k = product_sizes(product.a.shape, product.b.shape)
    positions = (np.arange(0, k, len(_ORDER))[:, None] + _ORDER).ravel()

    def reordered(lines: Array, fmt: Format) -> Array:
        padding = [(0, 0)] * (lines.ndim - 1) + [(0, len(positions) - k)]
        return np.pad(lines.view(fmt.dtype).astype(np.float16), padding)[..., positions]

    return reordered(product.a, formats[0]), reordered(product.b.swapaxes(-1, -2), formats[1]).swapaxes(-1, -2)


def widens(*formats: Format) -> bool:
    return {*formats} <= {E4M3, E5M2}
