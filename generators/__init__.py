"""Seeded conformance inputs, each named for the mistake that it exposes.

>>> a, b, c = make("alignment_edge", 4, 48, 8, "e5m2", seed=1)
>>> a.dtype.name, b.shape, c.dtype.name
('float8_e5m2', (48, 8), 'float32')
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import ACCUMULATORS, UNIT_INPUTS, as_format
from mmaemu.arithmetic.order import ceil_div
from mmaemu.arithmetic.steps import Arithmetic
from mmaemu.generators import alignment, extremes, ordinary
from mmaemu.generators.block_scales import scale_codes, shrink
from mmaemu.generators.draw import Draw, Drawn, as_codes
from mmaemu.generators.sparsity import spread
from mmaemu.runtime.floatmode import ieee_defaults

__all__ = ["GENERATORS", "NAMES", "Case", "ScaledCase", "for_arithmetic", "make"]

GENERATORS: dict[str, Callable[[Draw], Drawn]] = {
    generator.__name__: generator
    for generator in (
        ordinary.gauss40,
        ordinary.finite_codes,
        ordinary.exponent_windows,
        ordinary.opposed_exponents,
        ordinary.ramps,
        alignment.alignment_edge,
        alignment.cancellation,
        alignment.cancelling_subnormals,
        alignment.mirrored,
        alignment.large_accumulator,
        alignment.small_accumulator,
        alignment.carries,
        alignment.rounding_ties,
        extremes.sparse,
        extremes.signed_zeros,
        extremes.subnormals,
        extremes.underflow,
        extremes.underflow_ties,
        extremes.overflow,
        extremes.nan_inf,
        extremes.any_byte,
    )
}
NAMES = tuple(GENERATORS)


class Case(NamedTuple):
    """Row-major a [M, K], b [K, N] and c [M, N] in their formats' dtypes; tf32 is held as float32."""

    a: NDArray[Any]
    b: NDArray[Any]
    c: NDArray[Any]


class ScaledCase(NamedTuple):
    """A Case with `matmul`'s block_scales, which are None for an instruction that takes none."""

    a: NDArray[Any]
    b: NDArray[Any]
    c: NDArray[Any]
    block_scales: tuple[NDArray[Any], NDArray[Any]] | None


def make(
    name: str,
    m: int,
    k: int,
    n: int,
    a: Any = "e4m3",
    b: Any = None,
    *,
    acc: Any = "fp32",
    seed: int = 0,
    block: int = 32,
    aligned_bits: int = 13,
    sparse: bool = False,
) -> Case:
    """The inputs that generator `name` draws for a unit that aligns `block` products to `aligned_bits`.

    With `sparse`, a is 2:4 sparse, and `block` counts the kept products.
    """
    return _case(name, _draw(name, (m, k, n), (a, a if b is None else b, acc), seed, block, aligned_bits), sparse)


def for_arithmetic(
    name: str, arithmetic: Arithmetic, m: int, k: int, n: int, seed: int = 0, sparse: bool = False
) -> ScaledCase:
    """As `make`, with the formats and edges of one instruction, and its block scales."""
    step, scale = arithmetic.step, arithmetic.scale
    aligned_bits = getattr(getattr(step, "inner", step), "aligned_bits", arithmetic.acc.fraction_bits + 1)
    draw = _draw(name, (m, k, n), (arithmetic.a, arithmetic.b, arithmetic.acc), seed, step.block, aligned_bits)
    draw = replace(draw, shrink=shrink(name, arithmetic))
    case = _case(name, draw, sparse)
    if scale is None:
        return ScaledCase(*case, None)
    with ieee_defaults(), np.errstate(all="ignore"):
        of_a, of_b = (
            scale_codes(name, draw, scale, lines, arithmetic.scale_block).view(scale.dtype) for lines in (m, n)
        )
    return ScaledCase(*case, (of_a, np.ascontiguousarray(of_b.T)))


def _draw(name: str, sizes: tuple[int, int, int], formats: tuple[Any, ...], seed: int, block: int, bits: int) -> Draw:
    if name not in GENERATORS:
        raise ValueError(f"unknown generator {name!r}; choose from {', '.join(NAMES)}")
    a, b, acc = map(as_format, formats)
    if a not in UNIT_INPUTS or b not in UNIT_INPUTS or acc not in ACCUMULATORS:
        raise ValueError(f"a and b must be among {UNIT_INPUTS} and acc among {ACCUMULATORS}; got {a}, {b} and {acc}")
    if min(*sizes, seed) < 0 or min(block, bits) < 1:
        raise ValueError("m, k, n and seed cannot be negative, and block and aligned_bits must be at least 1")
    m, k, n = map(int, sizes)
    return Draw(m, k, n, a, b, acc, block, bits, np.random.default_rng([seed, crc32(name.encode())]))


def _case(name: str, draw: Draw, sparse: bool = False) -> Case:
    if sparse:
        half = replace(draw, k=ceil_div(draw.k, 4) * 2)
        (a, b, c), others = _case(name, half), _case(name, half).b
        return Case(*spread(draw, a, b, others), c)
    with ieee_defaults(), np.errstate(all="ignore"):
        drawn = zip(GENERATORS[name](draw), (draw.a, draw.b, draw.acc), strict=True)
        return Case(*(np.ascontiguousarray(as_codes(array, fmt)).view(fmt.dtype) for array, fmt in drawn))
