"""Inputs with no particular edge in mind: real-looking data, and wide spreads of exponents."""

import numpy as np

from mmaemu.arithmetic.formats import FP16, Codes, Format, Values
from mmaemu.generators.draw import Draw, Drawn, lowest


def gauss40(draw: Draw) -> Drawn:
    """Gaussian times 40, like scaled activations; narrower where the format or the accumulator cannot hold that."""
    widest = 4 if draw.acc == FP16 else 40
    a_spread, b_spread = (min(widest, fmt.largest / 3) for fmt in (draw.a, draw.b))
    return (
        draw.gaussian(draw.a, a_spread, (draw.m, draw.k)),
        draw.gaussian(draw.b, b_spread, (draw.k, draw.n)),
        draw.gaussian(draw.acc, 4 * a_spread * b_spread, (draw.m, draw.n)),
    )


def finite_codes(draw: Draw) -> Drawn:
    """Random bits, short of NaN, Inf and sizes that would overflow the accumulator."""

    def codes_below(fmt: Format, top: int, shape: tuple[int, int]) -> Codes:
        limit = min(fmt.largest, (2 - 2.0**-fmt.fraction_bits) * 2.0**top)
        magnitudes = draw.between(0, int(fmt.encode(np.array([limit]))[0]), shape)
        negative = draw.chance(0.5, shape) & ((magnitudes > 0) | (fmt.specials != "fnuz"))
        return (magnitudes | negative.astype(np.int64) << fmt.bits - 1).astype(fmt.code_dtype)

    return (
        codes_below(draw.a, draw.top(draw.a), (draw.m, draw.k)),
        codes_below(draw.b, draw.top(draw.b), (draw.k, draw.n)),
        codes_below(draw.acc, draw.acc.max_exponent - 2, (draw.m, draw.n)),
    )


def exponent_windows(draw: Draw) -> Drawn:
    """Each line keeps to a few binades of its own, so that outputs of every size see closely matched products."""
    tops = [draw.between(lowest(fmt), draw.top(fmt), (lines, 1)) for fmt, lines in draw.operands]
    a, b = (draw.numbers(top - draw.between(0, 4, (len(top), draw.k))) for top in tops)
    return a, b.T, draw.accumulator(tops[0] + tops[1].T + draw.between(-4, 4, (draw.m, draw.n)))


def opposed_exponents(draw: Draw) -> Drawn:
    """Where a is large b is small, which exposes a block exponent taken from each operand's own largest."""
    height = draw.rng.random(draw.k)

    def lines_at(fmt: Format, lines: int, share: Values) -> Values:
        exponents = np.rint(lowest(fmt) + share * (draw.top(fmt) - lowest(fmt))).astype(np.int64)
        return draw.numbers(exponents - draw.between(0, 2, (lines, draw.k)))

    level = (lowest(draw.a) + lowest(draw.b) + draw.top(draw.a) + draw.top(draw.b)) // 2
    return lines_at(draw.a, draw.m, height), lines_at(draw.b, draw.n, 1 - height).T, draw.accumulator(level)


def ramps(draw: Draw) -> Drawn:
    """Exponents climb or fall along K, so the running sum is overtaken by the products or leaves them behind."""
    along = np.linspace(0, 1, draw.k)
    drawn = []
    for fmt, lines in draw.operands:
        start, stop = draw.between(max(lowest(fmt), -40), min(draw.top(fmt), 40), (2, lines, 1))
        exponents = np.rint(start + (stop - start) * along).astype(np.int64)
        drawn.append(draw.numbers(exponents - draw.between(0, 3, (lines, draw.k))))
    return drawn[0], drawn[1].T, draw.accumulator(draw.between(-12, 4, (draw.m, draw.n)))
