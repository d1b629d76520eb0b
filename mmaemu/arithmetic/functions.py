"""CUDA 13's float32 functions, as the IEEE operations and special-function calls that nvcc turns them into."""

from collections.abc import Sequence
from math import inf, nan

from mmaemu.arithmetic import sfu
from mmaemu.arithmetic.expressions import F32, F64, I32, I64, U32, Expr, Operand, fma, rarely, where, with_sign_of, word
from mmaemu.arithmetic.sfu import SMALLEST_NORMAL

_LOG2_E, _LN_2 = word(0x3FB8AA3B), word(0x3F317218)
_TWO_OVER_PI = (0x3C439041, 0xDB629599, 0xF534DDC0, 0xFC2757D1, 0x4E441529, 0xA2F9836E)  # lowest word first


def exp2f(x: Expr) -> Expr:
    """Also PTX's `ex2.approx.f32`, which keeps subnormal results."""
    tiny = x < -126
    power = sfu.ex2(where(tiny, x * 0.5, x))
    return power * where(tiny, power, 1)


def rsqrtf(x: Expr) -> Expr:
    tiny = abs(x) < SMALLEST_NORMAL
    return sfu.rsqrt(x * where(tiny, 2**24, 1)) * where(tiny, 2**12, 1)


def exp_factors(x: Expr) -> tuple[Expr, Expr]:
    """`expf` is their product, which nvcc fuses with an addition that follows."""
    share = fma(x, word(0x3BBB989D), 0.5)
    share = where(share > 0, where(share < 1, share, 1), 0)
    nearest = (share * 252).rint()
    whole = nearest - where(fma(share, 252, -nearest) < 0, 127, 126)  # the exact product, rounded down
    return sfu.ex2(fma(x, word(0x32A57060), fma(x, _LOG2_E, -whole))), (whole.to(I32) + 127 << 23).view(F32)


def expf(x: Expr) -> Expr:
    fraction, power = exp_factors(x)
    return fraction * power


def logf(x: Expr) -> Expr:
    exponent, significand = _split(x, 0x3F2AAAAB)
    m = significand - 1
    series = (
        0xBE055027,
        0x3E1039F6,
        0xBDF8CDCC,
        0x3E0F2955,
        0xBE2AD8B9,
        0x3E4CED0B,
        0xBE7FFF22,
        0x3EAAAA78,
        0xBF000000,
    )
    return _logarithm(x, fma(exponent, _LN_2, fma(m * _horner(m, series), m, m)))


def log2f(x: Expr) -> Expr:
    exponent, significand = _split(x, 0x3F3504F3)
    m = significand - 1
    series = (0x3DC6B27F, 0xBE2C7F30, 0x3E2FCF2A, 0xBE374E43, 0x3E520BF4, 0xBE763C8B, 0x3E93BF99, 0xBEB8AA49)
    tail = m * (m * _horner(m, (*series, 0x3EF6384A, 0xBF38AA3B)))
    return _logarithm(x, exponent + fma(m, _LOG2_E, tail))


def sinf(x: Expr) -> Expr:
    return _sine(x, 0)


def cosf(x: Expr) -> Expr:
    return _sine(x, 1)


def tanhf(x: Expr) -> Expr:
    size, square = abs(x), x * x
    large = where(size >= word(0x41102CB4), 1, fma(sfu.rcp(sfu.ex2(size * word(0x4038AA3B)) + 1), -2, 1))
    small = fma(_horner(square, (0x3C80F082, 0xBD563CAE, 0x3E085941, 0xBEAAA9ED, 0)), x, x)
    return where(size >= word(0x3F19999A), with_sign_of(large, x), small)


def erff(x: Expr) -> Expr:
    size = abs(x)
    large = _horner(size, (0x38EB4C3A, 0xBAAE005B, 0x3C09919F, 0xBD24D99A, 0x3E235519, 0x3F69B4F9, 0x3F210A14))
    small = _horner(x * x, (0x38B1E96A, 0xBA574D20, 0x3BAAD5EA, 0xBCDC1BE7, 0x3DE718AF, 0xBEC093AC, 0x3E0375D3))
    return where(size >= word(0x3F8060FE), with_sign_of(1 - sfu.ex2(fma(large, -size, -size)), x), fma(small, x, x))


def powf(x: Expr, y: Expr) -> Expr:
    size = abs(x)
    high, low = _log2_in_two_parts(size)
    product = high * y
    in_range = abs(product) <= 152
    whole = where(in_range, product, 0).rint()
    rest = fma(low, y, fma(high, y, -product)) + (product - whole)
    result = _horner(rest, (0x391FCB8E, 0x3AAF85ED, 0x3C1D9856, 0x3D6357BB, 0x3E75FDEC, 0x3F317218, 0x3F800000))
    first = where(whole > 0, 127, -123).to(I32)  # two steps, so that only the second overflows or underflows
    result = result * (first + 127 << 23).view(F32) * (whole.to(I32) - first + 127 << 23).view(F32)
    result = where(in_range, result, where(product < 0, 0, inf))
    at_an_end = size.equals(0) | size.equals(inf)
    result = where(at_an_end, where(size.equals(0) ^ (y < 0), 0, inf), result)
    result = where((y - (y * 0.5).floor() * 2).equals(1) & y.floor().equals(y), with_sign_of(result, x), result)
    result = where(x.is_nan | y.is_nan | (x < 0) & ~at_an_end & ~y.floor().equals(y), nan, result)
    return where(x.equals(1) | y.equals(0) | x.equals(-1) & abs(y).equals(inf), 1, result)


def _horner(x: Expr, words: Sequence[int]) -> Expr:
    total: Operand = word(words[0])
    for coefficient in words[1:]:
        total = fma(total, x, word(coefficient))
    return x.like(total)


def _split(x: Expr, least: int) -> tuple[Expr, Expr]:
    """An exponent, and a significand in the binade that starts at the bits `least`."""
    tiny = x < SMALLEST_NORMAL
    bits = where(tiny, x * 2**23, x).view(I32)
    exponent = bits - least >> 23
    return exponent.to(F32) - where(tiny, 23, 0), (bits - (exponent << 23)).view(F32)


def _logarithm(x: Expr, ordinary: Expr) -> Expr:
    return where(x > 0, where(x < inf, ordinary, x), where(x.equals(0), -inf, nan))


def _log2_in_two_parts(x: Expr) -> tuple[Expr, Expr]:
    exponent, significand = _split(x, 0x3F3504F3)
    m, inverse = significand - 1, sfu.rcp(significand + 1)
    ratio = (m + m) * inverse
    ratio_low = inverse * fma(-ratio, m, (m - ratio) * 2)
    series = _horner(ratio * ratio, (0x3A2C32E4, 0x3B52E7DB, 0x3C93BB73, 0x3DF6384F)) * (ratio * ratio)
    high = fma(ratio, _LOG2_E, exponent)
    low = fma(ratio, word(0x32A55E34), fma(ratio_low, _LOG2_E, fma(ratio, _LOG2_E, exponent - high)))
    low = fma(series, ratio, fma(series * 3, ratio_low, low))
    total = high + low
    return total, low - (total - high)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    far = abs(x) >= 105615
    turns = where(abs(x) < 105615, x * word(0x3F22F983), 0).rint().to(I32)
    rest = x
    for piece in (0xBFC90FDA, 0xB3A22168, 0xA7C234C5):
        rest = fma(turns.to(F32), word(piece), rest)
    return rarely(
        far, lambda: _sine_of_parts(*_far_parts(x), quarter_turns), _sine_of_parts(turns, rest, quarter_turns)
    )


def _sine_of_parts(turns: Expr, rest: Expr, quarter_turns: int) -> Expr:
    turns, square = turns + quarter_turns, rest * rest
    sine = fma(_horner(square, (0xB94D4153, 0x3C0885E4, 0xBE2AAAA8)), fma(square, rest, 0), rest)
    cosine = fma(_horner(square, (0x37CBAC00, 0xBAB607ED, 0x3D2AAABB, 0xBEFFFFFF)), square, 1)
    result = where((turns & 1).equals(0), sine, cosine)
    return where((turns & 2).equals(0), result, 0 - result)


def _far_parts(x: Expr) -> tuple[Expr, Expr]:
    """Whole quarter turns and the rest, from 64 bits of the product of x's significand and 192 bits of 2 / pi."""
    significand, exponent = (x.bits << 8 | 1 << 31).to(I64), (x.bits >> 23 & 255) - 128
    carry, words = significand.like(0), []
    for piece in _TWO_OVER_PI:
        product = significand * piece + carry
        words.append(product & 0xFFFFFFFF)
        carry = product >> 32 & 0xFFFFFFFF
    words.append(carry)
    top, middle, bottom = words[6], words[5], words[4]
    for skip in (1, 2, 3):
        chosen = (exponent >> 5).equals(skip)
        top, middle, bottom = (where(chosen, words[6 - skip - i], old) for i, old in enumerate((top, middle, bottom)))
    shift = (exponent & 31).to(I64)
    window = (top << 32 | middle) << shift | bottom >> 32 - shift
    fraction = window << 2
    past_half = fraction < 0
    turns = ((window >> 62).to(U32) + past_half.to(U32)).view(I32)
    rest = (where(past_half, ~fraction, fraction).to(F64) * float.fromhex("0x1.921fb54442d19p-64")).to(F32)
    return where(x < 0, -turns, turns), where(abs(x) < inf, where(past_half ^ (x < 0), -rest, rest), nan)
