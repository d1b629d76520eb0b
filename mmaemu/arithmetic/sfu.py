"""Hopper's special-function unit: PTX's `ex2`, `rcp`, `rsqrt` and `lg2` in their `.approx.ftz.f32` forms.

Each is a quadratic on 64 or 128 segments of the fraction. Subnormal inputs and results count as zero.
"""

from collections.abc import Iterator
from functools import cache
from math import gcd, inf, nan

from mmaemu.arithmetic.expressions import F32, F64, I32, I64, U32, Expr, where, with_sign_of
from mmaemu.arithmetic.sfu_coefficients import EX2, LG2, RCP, RSQRT

Coefficients = tuple[tuple[int, int, int], ...]

SMALLEST_NORMAL = 2.0**-126
_FRACTION = (1 << 23) - 1
_LOW_BITS = 9  # a curve has 41 bits; all but these fit one word


def ex2(x: Expr) -> Expr:
    size = (where(abs(x) < 200, abs(x), 200) * 2**23).to(I32)
    fixed = where(x < 0, where((size & _FRACTION).equals(0), -size, ~size), size)
    result = ((fixed & ~_FRACTION) + (127 << 23)).bits + _fraction(EX2, fixed.bits & _FRACTION, 17)
    return where(fixed < -126 << 23, 0, where(x < 128, result.view(F32), x * inf))


def rcp(x: Expr) -> Expr:
    size = abs(x)
    result = ((253 - (size.bits >> 23) << 23) + _fraction(RCP, size.bits & _FRACTION, 16)).view(F32)
    result = where(size < SMALLEST_NORMAL, inf, where(size > 2.0**126, 0, result))
    return where(x.is_nan, x, with_sign_of(result, x))


def rsqrt(x: Expr) -> Expr:
    """One curve covers two binades."""
    above_one = x.view(I32) - 0x3F800000
    position = above_one.bits & 0xFFFFFF
    fraction = where(position.equals(0), 1 << 23, _fraction(RSQRT, position, 17))
    result = ((126 - (above_one >> 24) << 23).bits + fraction).view(F32)
    result = where(x > 0, where(x < inf, result, 0), nan)
    return where(abs(x) < SMALLEST_NORMAL, with_sign_of(x.like(inf), x), result)


def lg2(x: Expr) -> Expr:
    """The exponent and the curve are added with 36 bits after the point. Its ones' complement negates the sum."""
    high, low = _curve(LG2, x.bits & _FRACTION, 17, square_shift=0)
    exponent = (x.view(I32) >> 23) - 127
    fixed = (exponent.to(I64) << 38) + (high.to(I64) << _LOW_BITS) + low.to(I64) >> 2
    cut = where(fixed < 0, fixed + 1, fixed).to(F64).view(I64) & -1 << 29
    result = cut.view(F64).to(F32) * 2.0**-36
    result = where(x > 0, where(x < inf, where(x.equals(1), 0, result), x), nan)
    return where(abs(x) < SMALLEST_NORMAL, -inf, result)


def _fraction(coefficients: Coefficients, position: Expr, offset_bits: int) -> Expr:
    return _curve(coefficients, position, offset_bits, square_shift=2)[0] >> 17 - _LOW_BITS


def _curve(coefficients: Coefficients, position: Expr, offset_bits: int, square_shift: int) -> tuple[Expr, Expr]:
    """The exact sum of the three terms, in a high and a low part. The top of `position` picks the segment."""
    segment, offset = position >> offset_bits, (position & (1 << offset_bits) - 1).view(I32) << 17 - offset_bits
    constant_high, (constant_low, linear, square) = _look_up(coefficients, segment)
    mask = (1 << _LOW_BITS) - 1
    low = constant_low + linear * (offset & mask) + (square * _squared(offset >> 2) << square_shift)
    return constant_high + (linear * (offset >> _LOW_BITS) + (low >> _LOW_BITS)).view(U32), low & mask


def _squared(x: Expr) -> Expr:
    """The square of 15 bits, from a squarer that has only the top 15 of its 30 columns."""
    high = x >> 7
    total = high * high >> 1
    for bit in range(7):
        total = total + where((x & 1 << bit).equals(0), 0, high >> 7 - bit)
    return total


def _look_up(coefficients: Coefficients, segment: Expr) -> tuple[Expr, Iterator[Expr]]:
    highs, packed, fields = _tables(coefficients)
    entry = segment.look_up(packed)
    unpacked = ((entry >> shift & (1 << width) - 1).view(I32) * step + least for shift, width, step, least in fields)
    return segment.look_up(highs), unpacked


@cache
def _tables(coefficients: Coefficients) -> tuple[tuple[int, ...], tuple[int, ...], list[tuple[int, int, int, int]]]:
    """Two words for each segment, since look-ups are what a vector unit does worst."""
    constants, linears, squares = zip(*coefficients, strict=True)
    packed, fields, shift = [0] * len(constants), [], 0
    for column in ([constant % (1 << _LOW_BITS) for constant in constants], linears, squares):
        least = min(column)
        step = gcd(*(value - least for value in column))
        width = ((max(column) - least) // step).bit_length()
        packed = [entry | (value - least) // step << shift for entry, value in zip(packed, column, strict=True)]
        fields.append((shift, width, step, least))
        shift += width
    assert shift <= 32
    return tuple(constant >> _LOW_BITS for constant in constants), tuple(packed), fields
