"""Inputs at the ends of the number line: zeros, subnormals, underflow, overflow, NaN and Inf."""

import numpy as np

from mmaemu.arithmetic.formats import Codes, Format
from mmaemu.generators.alignment import power_and_dust
from mmaemu.generators.draw import Draw, Drawn, as_codes, lowest
from mmaemu.generators.ordinary import exponent_windows, finite_codes


def sparse(draw: Draw) -> Drawn:
    """Mostly signed zeros among values of any size. A product with a zero must not set the block exponent."""
    a, b = (
        draw.numbers(draw.between(max(lowest(fmt), -20), min(draw.top(fmt), 20), (lines, draw.k)))
        * draw.chance(draw.between(0, 6, (lines, 1)) / 8, (lines, draw.k))
        for fmt, lines in draw.operands
    )
    return a, b.T, draw.accumulator(draw.between(-30, 4, (draw.m, draw.n)), zeros=0.5)


def signed_zeros(draw: Draw) -> Drawn:
    """Every product is a zero, all of one sign in many outputs, and c is a zero or has only itself to be cut by."""
    a_is_zero = draw.chance(0.5, (draw.k,))
    a, b = (
        draw.numbers(draw.between(lowest(fmt), fmt.max_exponent, (lines, draw.k)), draw.leaning_signs(lines)) * ~is_zero
        for (fmt, lines), is_zero in zip(draw.operands, (a_is_zero, ~a_is_zero), strict=True)
    )
    return a, b.T, draw.accumulator(draw.between(lowest(draw.acc), 0, (draw.m, draw.n)), zeros=0.5)


def subnormals(draw: Draw) -> Drawn:
    """Subnormals times values of any size. They set the block exponent as if they were the smallest normal number."""
    a_is_tiny = draw.chance(0.5, (draw.k,))
    drawn = []
    for (fmt, lines), is_tiny in zip(draw.operands, (a_is_tiny, ~a_is_tiny), strict=True):
        tiny = draw.between(lowest(fmt), fmt.min_exponent - 1, (lines, draw.k))
        other = draw.between(max(lowest(fmt), draw.top(fmt) - 30), draw.top(fmt), (lines, draw.k))
        drawn.append(draw.numbers(np.where(is_tiny | draw.chance(0.2, (lines, 1)), tiny, other)))
    level = draw.a.min_exponent + draw.top(draw.b)
    return drawn[0], drawn[1].T, draw.accumulator(level - draw.between(0, 30, (draw.m, draw.n)), zeros=0.5)


def underflow(draw: Draw) -> Drawn:
    """Products and c among the accumulator's subnormals, or as near as the formats come: the exponent floor shows."""
    drawn = []
    for fmt, lines in draw.operands:
        top = draw.between(lowest(draw.acc) // 2, draw.acc.min_exponent // 2, (lines, 1)) + draw.shrink
        top = np.clip(top, lowest(fmt) + 2, fmt.max_exponent)
        drawn.append(draw.numbers(top - draw.between(0, 7, (lines, draw.k))))
    c_exponents = draw.between(lowest(draw.acc), draw.acc.min_exponent + 1, (draw.m, draw.n))
    return drawn[0], drawn[1].T, draw.accumulator(c_exponents, zeros=0.6)


def underflow_ties(draw: Draw) -> Drawn:
    """One product is half the accumulator's smallest subnormal, and a smaller one breaks the tie above the floor."""
    a, b = power_and_dust(draw, lowest(draw.acc) - 1 + 2 * draw.shrink)
    a *= np.where(draw.chance(0.3, (draw.m, 1)), 2, 1)
    return a, b.T, draw.accumulator(lowest(draw.acc), zeros=0.8)


def overflow(draw: Draw) -> Drawn:
    """A few lines reach past the accumulator's range, some only to cancel, and c often stands at its very end."""
    drawn = []
    first = np.arange(0, draw.k - 1, 2)
    for (fmt, lines), sign in zip(draw.operands, (1, -1), strict=True):
        values = draw.numbers(draw.top(fmt) - draw.between(0, 3, (lines, draw.k)))
        huge = draw.few(lines)
        reach = np.minimum(draw.acc.max_exponent // 2 + draw.between(-1, 3, (len(huge), 1)), fmt.max_exponent)
        values[huge] = draw.numbers(reach - draw.between(0, 2, (len(huge), draw.k)))
        values[huge[::2, None], first + 1] = sign * values[huge[::2, None], first]
        drawn.append(values)
    shape = (draw.m, draw.n)
    at_the_end = draw.acc.largest * (1 - draw.between(0, 3, shape) ** 5 * 2.0**-draw.acc.fraction_bits / 2)
    c = np.where(draw.chance(0.2, shape), at_the_end * draw.signs(shape), draw.accumulator(draw.acc.max_exponent))
    return drawn[0], drawn[1].T, c


def nan_inf(draw: Draw) -> Drawn:
    """A few lines hold one or two NaN or Inf codes, which meet zeros and one another; so does a little of c."""
    a, b, c = exponent_windows(draw)
    drawn = []
    for values, (fmt, lines) in zip((a, b.T), draw.operands, strict=True):
        codes = as_codes(values * draw.chance(0.8, values.shape), fmt)
        ruined = draw.few(lines if draw.k else 0)
        for chosen in (ruined, ruined[1::2]):
            codes[chosen, draw.between(0, draw.k - 1, chosen.shape)] = _special_codes(draw, fmt, chosen.shape)
        drawn.append(codes)
    c = np.where(draw.chance(0.06, c.shape), _special_codes(draw, draw.acc, c.shape), as_codes(c, draw.acc))
    return drawn[0], drawn[1].T, c


def any_byte(draw: Draw) -> Drawn:
    """Random bits. In a few lines, and in a little of c, nothing is ruled out: NaN payloads, Inf, the largest codes."""
    a, b, c = finite_codes(draw)
    for lines, fmt in ((a, draw.a), (b.T, draw.b)):
        wild = draw.few(len(lines))
        lines[wild] = draw.any_codes(fmt, (len(wild), draw.k))
    return a, b, np.where(draw.chance(0.1, c.shape), draw.any_codes(draw.acc, c.shape), c)


def _special_codes(draw: Draw, fmt: Format, shape: tuple[int, ...]) -> Codes:
    """Inf and NaN of either sign and any payload; the largest values in a format that has neither."""
    sign = draw.chance(0.5, shape).astype(np.int64) << fmt.bits - 1
    magnitude = np.full(shape, fmt.nan_code or (1 << fmt.bits - 1) - 1)
    if fmt.specials == "ieee":
        payload_bits = fmt.fraction_bits + fmt.ignored_bits
        payload = draw.between(0, (1 << payload_bits) - 1, shape) >> draw.between(0, payload_bits - 1, shape)
        magnitude = (magnitude >> payload_bits << payload_bits) | payload * draw.chance(0.4, shape)
    return (sign | magnitude).astype(fmt.code_dtype)
