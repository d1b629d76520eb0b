"""The fused multiply-add of the float64 units, on codes. NumPy has none, so it is built from exact pieces."""

import numpy as np

from mmaemu.arithmetic.formats import Codes, Values
from mmaemu.arithmetic.rounding import sticky_sum, sum_and_error

QUIET = 1 << 51
INVALID = 0xFFF8000000000000  # from Inf x 0 and Inf - Inf

_FAR_BELOW = -300  # binades, from which on a term only decides a tie


def fma(a: Codes, b: Codes, c: Codes) -> Codes:
    """A NaN operand comes out with its payload, made quiet. Of several, b's wins, then c's."""
    x, y, z = (codes.astype(np.uint64).view(np.float64) for codes in (a, b, c))
    nonzero_product = np.isfinite(x) & np.isfinite(y) & (x != 0) & (y != 0)
    value = np.where(nonzero_product, np.where(np.isfinite(z), _rounded_once(x, y, z), z), x * y + z)
    codes = np.where(np.isnan(value), np.uint64(INVALID), value.view(np.uint64))
    for operand in (x, z, y):
        codes = np.where(np.isnan(operand), operand.view(np.uint64) | QUIET, codes)
    return codes


def _rounded_once(x: Values, y: Values, z: Values) -> Values:
    """x * y + z for finite values. The terms are first moved near 1, where nothing overflows or underflows."""
    (x, x_exponent), (y, y_exponent), (z, z_exponent) = map(np.frexp, (x, y, z))
    exponent = x_exponent + y_exponent
    top = np.where(z == 0, exponent, np.maximum(exponent, z_exponent))
    high, low = (np.ldexp(part, np.maximum(exponent - top, _FAR_BELOW)) for part in _product_and_error(x, y))
    head, tail = sum_and_error(high, np.ldexp(z, np.maximum(z_exponent - top, _FAR_BELOW)))
    total, lost = sum_and_error(head, sticky_sum([tail, low]))
    # Moving back rounds a subnormal a second time. That errs only on a tie which the first rounding made.
    result = np.ldexp(total, top)
    missed = total - np.ldexp(result, -top)
    false_tie = (abs(missed) == np.ldexp(1.0, -1075 - top)) & (np.sign(missed) * lost > 0)
    return np.where(false_tie, np.nextafter(result, missed * np.inf), result)


def _product_and_error(x: Values, y: Values) -> tuple[Values, Values]:
    """Dekker's product: halves of 26 bits multiply exactly."""
    x_high, y_high = (np.rint(factor * 2.0**26) * 2.0**-26 for factor in (x, y))
    x_low, y_low, product = x - x_high, y - y_high, x * y
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
