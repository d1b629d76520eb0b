"""The block steps in NumPy: the definition that every kernel is checked against.

Values are float64, which holds every product and aligned sum exactly and carries NaN and Inf by the rules that the
hardware follows. The first axis runs along K; the others are independent outputs.
"""

from dataclasses import dataclass
from typing import Any, assert_never

import numpy as np

from mmaemu.arithmetic.formats import FP32, Codes, Format, Values
from mmaemu.arithmetic.rounding import Exponents, add, exponent_of, fma, round_to, snap, sticky_sum
from mmaemu.arithmetic.steps import Aligned, Arithmetic, Exact, FmaChain, Grouped, LateAdd, Pairwise, Staged

# The exponent of a zero. Any sum that includes it stays below NO_FLOOR, which is below any real exponent.
ABSENT = -4000
NO_FLOOR = -900


@dataclass(frozen=True)
class Terms:
    """Values with the exponents that the hardware sees, which for subnormals and products are not their own."""

    value: Values
    exponent: Exponents

    @classmethod
    def of(cls, value: Values, min_exponent: int) -> "Terms":
        return cls(value, np.where(value == 0, ABSENT, exponent_of(value, min_exponent)).astype(np.int16))

    def __getitem__(self, index: Any) -> "Terms":
        return Terms(self.value[index], self.exponent[index])

    def __mul__(self, other: "Terms") -> "Terms":
        return Terms(self.value * other.value, self.exponent + other.exponent)


def operand_terms(codes: Codes, fmt: Format, arithmetic: Arithmetic, scale_codes: Codes | None = None) -> Terms:
    """An operand as the step reads it. `scale_codes` holds each element's block scale."""
    value = fmt.decode(codes)
    if isinstance(arithmetic.step, Pairwise):
        value = _flush_input(value, fmt)
    terms = Terms.of(value, arithmetic.min_exponent(fmt))
    if isinstance(arithmetic.step, Grouped):
        terms = Terms(value, np.where(value == 0, ABSENT, 0).astype(np.int16))
    if arithmetic.scale is None or scale_codes is None:
        return terms
    return terms * Terms.of(arithmetic.scale.decode(scale_codes), arithmetic.scale.min_exponent)


def block_step(products: Terms, c: Values, arithmetic: Arithmetic) -> Values:
    """Add one block of products to the accumulator."""
    step, acc = arithmetic.step, arithmetic.acc
    match step:
        case Aligned():
            return aligned_sum(products, c, step, acc)
        case LateAdd():
            chain = np.zeros_like(c)
            for index in range(step.passes):
                chain = aligned_sum(products[step.members(index)], chain, step.inner, acc)
            return add(chain, c, acc)
        case Grouped():
            return aligned_sum(group_sums(products, step.group), c, step.inner, acc)
        case Exact():
            return round_to(sticky_sum([c, *products.value]) + 0.0, acc)
        case Pairwise():
            return pairwise_sum(products.value, c, acc)
        case Staged():
            return staged_sum(products, c, step, acc)
        case FmaChain():
            for product in products.value:
                c = fma(product, np.ones(()), c)
            return c
    assert_never(step)


def aligned_sum(products: Terms, c: Values, step: Aligned, acc: Format) -> Values:
    """NVIDIA's step. Only `align` and `renormalize` discard bits."""
    grid = largest_exponent(products, c, step, acc) - step.aligned_bits
    units = align(products.value, grid).sum(axis=0) + align(c, grid)
    return renormalize(np.ldexp(units, grid), step, acc)


def largest_exponent(products: Terms, c: Values, step: Aligned, acc: Format) -> Exponents:
    largest = np.maximum(products.exponent.max(axis=0), Terms.of(c, acc.min_exponent).exponent)
    return np.maximum(largest, NO_FLOOR if step.floor is None else step.floor)


def align(value: Values, grid: Exponents) -> Values:
    """Count whole units of 2^grid, cutting toward zero with no sticky bit."""
    units = value * np.ldexp(1.0, -grid)
    return np.trunc(units, out=units)


def renormalize(total: Values, step: Aligned, acc: Format) -> Values:
    """Round a block's exact sum into the accumulator. A zero result is always +0."""
    return round_to(total, acc, step.rounding, step.kept_bits(acc)) + 0.0


def group_sums(products: Terms, group: int) -> Terms:
    shape = (-1, group, *products.value.shape[1:])
    return Terms(products.value.reshape(shape).sum(axis=1), products.exponent.reshape(shape).max(axis=1))


def pairwise_sum(products: Values, c: Values, acc: Format) -> Values:
    """CDNA2's step."""
    level = _round_and_flush(products, acc)
    while len(level) > 1:
        level = _round_and_flush(level[0::2] + level[1::2], acc)
    return _round_and_flush(level[0] + _flush_input(c, acc), acc)


def staged_sum(products: Terms, c: Values, step: Staged, acc: Format) -> Values:
    """CDNA3's step."""
    summed = staged_products(products, step)
    c_exponent = np.where(c == 0, acc.min_exponent, exponent_of(c, acc.min_exponent))
    top = np.maximum(summed.exponent, c_exponent)
    if step.drop_c_below is not None:
        c = np.where(np.isfinite(c) & (c_exponent < top - step.drop_c_below), 0.0, c)
    total = snap(summed.value, top - step.sum_bits, np.floor) + snap(c, top - step.aligned_bits, np.floor) + 0.0
    return round_to(snap(total, exponent_of(total, acc.min_exponent) - (step.sum_bits - 1), np.floor), acc)


def staged_products(products: Terms, step: Staged) -> Terms:
    """The first stage of CDNA3's step: the products' sum, with their largest exponent."""
    value = np.where(np.abs(products.value) >= 2.0 ** (FP32.max_exponent + 1), products.value * np.inf, products.value)
    by_lane = (-1, step.lanes, *value.shape[1:])
    tops = np.maximum(products.exponent.reshape(by_lane).max(axis=0), NO_FLOOR)
    sums = np.ldexp(align(value.reshape(by_lane), tops - step.aligned_bits).sum(axis=0), tops - step.aligned_bits)
    top = tops.max(axis=0)
    return Terms(snap(sums, top - step.aligned_bits, np.floor).sum(axis=0), top)


def _flush_input(value: Values, fmt: Format) -> Values:
    return np.where(np.abs(value) < 2.0**fmt.min_exponent, 0.0, value)


def _round_and_flush(value: Values, acc: Format) -> Values:
    rounded = round_to(value, acc)
    return np.where(np.abs(rounded) < 2.0**acc.min_exponent, rounded * 0.0, rounded)
