"""The model of a kernel that also takes scales or a bias, and the values that it is given for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.arrays.host import Array
from mmaemu.library.call import scaled_mm
from mmaemu.library.scales import find_layout, scale_shapes
from mmaemu.library.unscaled import mm
from mmaemu.ops.product import Product

_POOL = 4093  # a prime, so that no tile of a kernel sees the same values as its neighbour


@dataclass(frozen=True)
class LibraryCall:
    """`scaled_mm` with `options`, or `mm` where there is neither a `scaling` nor a block scale."""

    scaling: str | None
    bias: Format | None
    options: dict[str, Any]
    seed: int = 0

    def is_ambiguous(self, m: int, k: int, n: int) -> bool:
        """Whether a kernel that tells the layout from the scales' shapes, as torch does, would take it for another."""
        if self.scaling is None:
            return False
        found = find_layout(self.options["recipe"].scalings, *scale_shapes(self.scaling, m, n, k), (), m, n, k)
        return found is None or found[0] != self.scaling

    def arrays(self, product: Product) -> dict[str, Array]:
        """The scales and the bias. Each value depends only on its place, so a case keeps them as it shrinks."""
        (m, k), n = product.a.shape, product.b.shape[1]
        rng, arrays = np.random.default_rng(self.seed), {}

        def drawn(pool: Array, shape: tuple[int, ...], fmt: Format) -> Array:
            return pool[np.add.outer(np.arange(shape[0]) * 67, np.arange(shape[1])) % _POOL].astype(fmt.dtype)

        if self.scaling:
            for role, shape in zip(("scale_a", "scale_b"), scale_shapes(self.scaling, m, n, k), strict=True):
                arrays[role] = drawn(np.ldexp(rng.uniform(1, 2, _POOL), rng.integers(-5, 1, _POOL)), shape, FP32)
        if self.bias:
            pool = np.ldexp(rng.uniform(-1, 1, _POOL), rng.integers(-8, 8, _POOL))
            arrays["bias"] = drawn(pool, (1, n), self.bias)[0]
        return arrays

    def compute(self, product: Product) -> Array:
        options: dict[str, Any] = self.options | self.arrays(product) | {"in_format": product.in_format}
        if product.block_scales:
            options |= {"scale_a": product.block_scales[0], "scale_b": product.block_scales[1]}
            return scaled_mm(product.a, product.b, swizzled=False, **options)
        if self.scaling:
            return scaled_mm(product.a, product.b, scaling=self.scaling, **options)
        return mm(product.a, product.b, **options)
