"""Single roundings of float64 arrays, and the exact sums that feed them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmaemu.arithmetic.formats import FP32, Format, Values
from mmaemu.arithmetic.steps import Rounding

Exponents = NDArray[np.signedinteger[Any]]

_EXPONENT_FIELD = 0x7FF << 52


def exponent_of(x: Values, at_least: int) -> Exponents:
    return np.maximum(np.frexp(x)[1] - 1, at_least)


def snap(x: Values, grid: Exponents, direction: np.ufunc) -> Values:
    """Move `x` to a multiple of 2^grid by np.trunc, np.floor or np.rint."""
    return np.ldexp(direction(np.ldexp(x, -grid)), grid)


def round_to(x: Values, fmt: Format, rounding: Rounding = "nearest_even", fraction_bits: int | None = None) -> Values:
    """Round once into `fmt`, on its subnormal grid where need be. What leaves its range is Inf in either rounding."""
    grid = exponent_of(x, fmt.min_exponent) - (fraction_bits or fmt.fraction_bits)
    rounded = snap(x, grid, np.rint if rounding == "nearest_even" else np.trunc)
    return np.where(np.abs(rounded) > fmt.largest, rounded * np.inf, rounded)


def saturate_to(x: Values, fmt: Format) -> Values:
    """Round once to nearest-even, after bringing all but NaN into the finite range of `fmt`."""
    clipped = np.asarray(np.clip(x, -fmt.largest, fmt.largest), np.float64)
    binade = (clipped.view(np.int64) & _EXPONENT_FIELD).view(np.float64)
    # The anchor's last place is the format's, so adding it rounds once and taking it away is exact.
    anchor = np.maximum(binade, 2.0**fmt.min_exponent) * (1.5 * 2.0 ** (52 - fmt.fraction_bits))
    return np.copysign(clipped + anchor - anchor, clipped)


def past_ties(x: Values) -> Values:
    """`x` with its last bit set. A tie of a narrower format moves just away from zero, and nothing else crosses one."""
    return (x.view(np.uint64) | np.isfinite(x)).view(np.float64)


def sticky_sum(terms: Iterable[Values]) -> Values:
    """The exact sum, with all that float64 cannot hold folded into its last bit, so that `round_to` rounds it once."""
    first, *others = terms
    plain, pieces = first, [first]  # the pieces add up exactly, do not overlap, and grow in size
    for term in others:
        plain = plain + term
        for index, piece in enumerate(pieces):
            term, pieces[index] = sum_and_error(term, piece)
        pieces.append(term)
    total = pieces[0]
    for piece in pieces[1:]:
        total, error = sum_and_error(total, piece)
        needs_last_bit = (error != 0) & (total.view(np.int64) & 1 == 0)
        total = np.where(needs_last_bit, np.nextafter(total, error * np.inf), total)
    signed_zero = np.where(plain == 0, plain, 0.0)
    return np.where(np.isfinite(plain), np.where(total == 0, signed_zero, total), plain)


def add(x: Values, y: Values, fmt: Format = FP32) -> Values:
    """IEEE addition of two values of `fmt`. float64 has over twice their bits, so its own rounding cannot show."""
    return round_to(x + y, fmt)


def multiply(x: Values, y: Values) -> Values:
    """IEEE float32 multiplication."""
    return round_to(x * y, FP32)


def fma(x: Values, y: Values, z: Values) -> Values:
    """IEEE float32 fused multiply-add."""
    return round_to(sticky_sum([x * y, z]), FP32)


def sum_and_error(x: Values, y: Values) -> tuple[Values, Values]:
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)
