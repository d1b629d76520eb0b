"""A slow oracle in exact fractions, one output at a time. It imports nothing from mmaemu and reads steps as data.

Python floats only carry values, so that signed zeros, Inf and NaN have a form; every rounding is done on Fractions.
"""

import math
from fractions import Fraction
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

TWO = Fraction(2)


class BitFields(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    bias: int
    largest: float
    nan: int | None


LAYOUTS = {
    "e4m3": BitFields(4, 3, 7, 448, 0x7F),
    "e5m2": BitFields(5, 2, 15, 57344, 0x7F),
    "e4m3fnuz": BitFields(4, 3, 8, 240, 0x80),
    "e5m2fnuz": BitFields(5, 2, 16, 57344, 0x80),
    "e2m3": BitFields(2, 3, 1, 7.5, None),
    "e3m2": BitFields(3, 2, 3, 28, None),
    "e2m1": BitFields(2, 1, 1, 6, None),
    "fp16": BitFields(5, 10, 15, 65504, 0x7FFF),
    "bf16": BitFields(8, 7, 127, float.fromhex("0x1.fep127"), 0x7FFF),
    "tf32": BitFields(8, 10, 127, float.fromhex("0x1.ffcp127"), 0x7FFFFFFF),
    "fp32": BitFields(8, 23, 127, float.fromhex("0x1.fffffep127"), 0x7FFFFFFF),
}
WITH_INFINITY = ("e5m2", "fp16", "bf16", "tf32", "fp32")


def min_exponent(fmt):
    return {"e8m0": -127, "ue4m3": -6}.get(fmt) or 1 - LAYOUTS[fmt].bias


def decode(code, fmt):
    code = int(code)
    if fmt == "e8m0":
        return math.nan if code == 255 else 2.0 ** (code - 127)
    if fmt == "ue4m3":
        return decode(code & 0x7F, "e4m3")
    exponent_bits, fraction_bits, bias, largest, _ = LAYOUTS[fmt]
    if fmt.endswith("fnuz") and code == 0x80:
        return math.nan
    rest, fraction = divmod(code >> 13 if fmt == "tf32" else code, 1 << fraction_bits)
    negative, field = divmod(rest, 1 << exponent_bits)
    magnitude = math.ldexp(fraction + (field > 0) * (1 << fraction_bits), max(field, 1) - bias - fraction_bits)
    if magnitude > largest:
        magnitude = math.inf if fmt in WITH_INFINITY and fraction == 0 else math.nan
    return -magnitude if negative else magnitude


def encode(value, fmt):
    exponent_bits, fraction_bits, bias, _, nan = LAYOUTS[fmt]
    if math.isnan(value):
        return nan or 0
    if math.isinf(value):
        code = (1 << exponent_bits) - 1 << fraction_bits
    else:
        top = exponent(value, 1 - bias) if value else 1 - bias
        code = (top + bias - 1 << fraction_bits) + int(abs(Fraction(value)) / TWO ** (top - fraction_bits))
    if math.copysign(1, value) < 0 and (code or not fmt.endswith("fnuz")):
        code += 1 << exponent_bits + fraction_bits
    return code << 13 if fmt == "tf32" else code


def exponent(value, at_least):
    size = abs(Fraction(value))
    guess = size.numerator.bit_length() - size.denominator.bit_length()
    return max(guess if TWO**guess <= size else guess - 1, at_least)


def to_grid(value, grid, direction):
    """`direction` is math.trunc, math.floor or round, which takes ties to even."""
    return direction(Fraction(value) / TWO**grid) * TWO**grid


def rounded(value, fmt, direction=round, fraction_bits=99):
    """One rounding of a Fraction. An exact zero is +0; what rounds to zero keeps its sign."""
    if value == 0:
        return 0.0
    grid = exponent(value, min_exponent(fmt)) - min(fraction_bits, LAYOUTS[fmt].fraction_bits)
    size = abs(to_grid(value, grid, direction))
    return (math.inf if size > LAYOUTS[fmt].largest else float(size)) * (1 if value > 0 else -1)


def saturated(value, fmt):
    largest = LAYOUTS[fmt].largest
    return ieee_sum([max(min(value, largest), -largest)], fmt)


def special(values):
    """The NaN or Inf that a sum of these comes to, or 0 if all are finite."""
    return sum(value for value in values if not math.isfinite(value))


def ieee_sum(values, fmt="fp32"):
    """The sum, rounded once. No value here has over 53 bits, so the callers' float products are exact."""
    if not any(values):
        return reduce(float.__add__, values)
    return special(values) or rounded(sum(map(Fraction, values)), fmt)


class Term(NamedTuple):
    value: float
    exponent: int | None  # None for a zero, NaN or Inf


def term(value, at_least):
    return Term(value, exponent(value, at_least) if value and math.isfinite(value) else None)


def times(*terms):
    exponents = [each.exponent for each in terms]
    return Term(math.prod(each.value for each in terms), None if None in exponents else sum(exponents))


def top_of(terms, *others):
    return max((e for e in (*(each.exponent for each in terms), *others) if e is not None), default=-10000)


def aligned(products, c, step, acc):
    terms = [*products, term(c, min_exponent(acc))]
    if result := special(each.value for each in terms):
        return result
    grid = top_of(terms, step.floor) - step.aligned_bits
    total = sum(to_grid(each.value, grid, math.trunc) for each in terms if each.value)
    return rounded(total, acc, math.trunc if step.rounding == "toward_zero" else round, step.result_bits) or 0.0


def late_add(products, c, step, acc):
    pairs = pieces(products, 2)
    chain = 0.0
    for index in range(step.passes):
        chain = aligned([each for pair in pairs[index :: step.passes] for each in pair], chain, step.inner, acc)
    return ieee_sum([chain, c], acc)


def grouped(products, c, step, acc):
    groups = [Term(sum(each.value for each in group), top_of(group)) for group in pieces(products, step.group)]
    return aligned(groups, c, step.inner, acc)


def exact(products, c, step, acc):
    return ieee_sum([0.0, c, *(each.value for each in products)], acc)


def pairwise(products, c, step, acc):
    def flushed(*values):
        total = ieee_sum(values, acc)
        return math.copysign(0.0, total) if abs(total) < 2.0**-126 else total

    def tree(values):
        half = len(values) // 2
        return flushed(tree(values[:half]), tree(values[half:])) if half else flushed(values[0].value)

    return flushed(tree(products), 0.0 if abs(c) < 2.0**-126 else c)


def staged(products, c, step, acc):
    if result := special([c, *(each.value * math.inf for each in products if not abs(each.value) < 2.0**128)]):
        return result
    top, total = top_of(products), 0
    for lane in (products[first :: step.lanes] for first in range(step.lanes)):
        lane_sum = sum(to_grid(each.value, top_of(lane) - step.aligned_bits, math.trunc) for each in lane if each.value)
        total += lane_sum and to_grid(lane_sum, top - step.aligned_bits, math.floor)
    c_exponent = exponent(c, -126) if c else -126
    top = max(top, c_exponent)
    total = to_grid(total, top - step.sum_bits, math.floor)
    if step.drop_c_below is None or c_exponent >= top - step.drop_c_below:
        total += to_grid(c, top - step.aligned_bits, math.floor)
    return rounded(total and to_grid(total, exponent(total, -126) - step.sum_bits + 1, math.floor), acc)


def fma_chain(products, c, step, acc):
    return reduce(lambda total, product: ieee_sum([product.value, total]), products, c)


STEPS = {
    "Aligned": aligned,
    "LateAdd": late_add,
    "Grouped": grouped,
    "Exact": exact,
    "Pairwise": pairwise,
    "Staged": staged,
    "FmaChain": fma_chain,
}


def pieces(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def products_of(arithmetic, a, b, scales_a=None, scales_b=None):
    """One Term for each k, from a row and a column of codes and the codes of their block scales."""
    kind = type(arithmetic.step).__name__

    def operand(code, fmt):
        value = decode(code, fmt.name)
        if kind == "Pairwise" and abs(value) < 2.0 ** min_exponent(fmt.name):
            value = 0.0
        if kind == "Grouped":
            return Term(value, 0 if value else None)
        return term(value, min_exponent((arithmetic.widen_to or fmt).name))

    def scales(k):
        if scales_a is None:
            return []
        fmt = arithmetic.scale.name
        return [term(decode(s[k // arithmetic.scale_block], fmt), min_exponent(fmt)) for s in (scales_a, scales_b)]

    return [times(operand(a[k], arithmetic.a), operand(b[k], arithmetic.b), *scales(k)) for k in range(len(a))]


def chain(arithmetic, products, c):
    step = arithmetic.step
    for block in pieces(products, step.block):
        padded = block + [Term(0.0, None)] * (step.block - len(block))
        c = STEPS[type(step).__name__](padded, c, step, arithmetic.acc.name)
    return c


def add(x, y):
    return ieee_sum([x, y])


def part_sum(arithmetic, products, part, c, run, promote=None):
    """`part` lists indices along K. `promote(chain, first index, total)` takes the place of a run's addition."""
    if run is None:
        return chain(arithmetic, [products[k] for k in part], c)
    for indices in pieces(part, run):
        partial = chain(arithmetic, [products[k] for k in indices], 0.0)
        c = promote(partial, indices[0], c) if promote else add(c, partial)
    return c


def add_parts(sums, in_pairs=False, groups=()):
    for size in groups:
        sums = [reduce(add, group) for group in pieces(sums, size)]
    if in_pairs:
        half = (len(sums) + 1) // 2
        pairs = zip_longest(sums[:-1][:half], sums[half:-1], fillvalue=-0.0)
        sums = [sums[-1], *(add(*pair) for pair in pairs)]
    return reduce(add, sums)


def scaled(x, scale_a, scale_b, addend, order):
    first, second = {
        "together": (x, ieee_sum([scale_a * scale_b])),
        "a_first": (ieee_sum([x * scale_a]), scale_b),
        "b_first": (ieee_sum([x * scale_b]), scale_a),
    }[order]
    return ieee_sum([first * second, addend])
