"""The Aligned, LateAdd and Grouped steps: by one FMA a product, in integers, or step for step."""

import math
from collections.abc import Callable
from functools import reduce

from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.steps import Grouped, LateAdd
from mmaemu.cpu.jit.function import Variable
from mmaemu.cpu.jit.halves import joined, upper_halves
from mmaemu.cpu.jit.rounding import (
    binade,
    binade_of,
    finite_binade_of,
    higher,
    lane_format,
    per_unit,
    round_to,
    unit,
)
from mmaemu.cpu.jit.values import F32, I32, Value
from mmaemu.cpu.spec import KernelSpec
from mmaemu.cpu.strip import Rows, Strip

# 256 products of this exponent add up to less than the last place of the largest float32.
HIGHEST_TAME = 94


def late_add(strip: Strip, c: Rows, step: LateAdd) -> Rows:
    chains = [Variable(zero) for zero in strip.zeros()]
    for index in strip.function.unrolled(step.passes, 1):
        results = aligned(strip.set(index), lambda: [chain.value for chain in chains])
        for chain, value in zip(chains, results, strict=True):
            chain.value = value
    # A float64 sum of two float32 is inexact only when one is too small to matter, so its mode cannot show.
    return [round_to(chain.value + each, strip.spec.arithmetic.acc) for chain, each in zip(chains, c, strict=True)]


def aligned(strip: Strip, read_c: Callable[[], Rows]) -> Rows:
    """c is read as late as possible, since it fills half the registers."""
    spec, largest = strip.spec, strip.largest_exponents()
    if spec.step_for_step:
        return _step_for_step(strip, read_c(), largest)
    if spec.method == "integers":
        c = read_c()
        return _with_specials(strip, c, largest, _in_integers(strip, c, largest))
    tame = _tame_range(spec)
    low, high = spec.product_range
    if tame is None or (tame[0] <= low and high <= tame[1]):
        return _one_fma(strip, read_c, largest, tame is not None)
    # Real data seldom comes near the ends of float32, so look before paying for them.
    present, first, last = (max(spec.packed_product(exponent), 2 * spec.span) for exponent in (low, *tame))
    too_low = reduce(Value.min, (top - present for top in largest)) < first - present
    wild = too_low | (reduce(Value.max, largest) > last)
    results = [Variable(zero) for zero in strip.zeros()]
    for is_wild in strip.function.either(wild.any()):
        for result, value in zip(results, _one_fma(strip, read_c, largest, not is_wild), strict=True):
            result.value = value
    return [result.value for result in results]


def _tame_range(spec: KernelSpec) -> tuple[int, int] | None:
    """The largest product exponents for which, whatever c is, renormalising is no more than clearing low bits."""
    step = spec.aligned
    if spec.arithmetic.acc != FP32 or step.rounding != "toward_zero":
        return None
    if spec.lane == F32:
        return spec.product_range
    if step.result_bits < FP32.fraction_bits:
        return None
    # From here up, a sum is a multiple of the smallest subnormal.
    return FP32.min_exponent + max(step.aligned_bits - FP32.fraction_bits, 0), HIGHEST_TAME


def _one_fma(strip: Strip, read_c: Callable[[], Rows], largest: Rows, tame: bool) -> Rows:
    """Rounding toward zero, an FMA onto a positive anchor whose last place is the grid's floors its product.

    Each term is nudged away from zero, so that none but zero lies on the grid and none has crossed a point of it.
    A negative term is then floored to exactly one unit below its cut value, and the anchor starts higher by their
    count. For NaN or Inf in c the anchor's exponent wraps round to a finite one, and IEEE arithmetic carries every
    special value as the hardware does. c must not be -0, which would count as negative.
    """
    spec, step, fmt = strip.spec, strip.spec.aligned, lane_format(strip.spec.lane)
    places = fmt.fraction_bits
    half, floor = spec.lane.bits // 2, _floor(spec, tame)
    fields = strip.by_row([strip.fields(top, step.floor if floor is None else floor) for top in largest])
    uppers, starts = [], []
    # Whole numbers are worked out on the halves of the lanes, of which a register holds twice as many.
    for field, negatives, each in zip(fields, strip.by_row(strip.negative_products()), read_c(), strict=True):
        upper = upper_halves(each)
        of_c = upper & binade(fmt.bias + 1, spec.lane) >> half
        if floor is None:
            of_c = upper.equals(0).select(upper, of_c.max(binade(spec.arithmetic.acc.min_exponent, spec.lane) >> half))
        anchor = of_c.max(field << places - half) + (2 * (places - step.aligned_bits) + 1 << places - half - 1)
        raised = joined(negatives + (upper >> half - 1), anchor)
        uppers.append(anchor)
        # c has at most `places` significant bits, so the smallest nudge that the lane can express is small enough.
        starts.append(each.intrinsic("fma", 1 + 2.0**-places, raised.view(spec.lane)))
    ends = strip.fold(starts, lambda _, total, a, b: a.intrinsic("fma", b, total), 0, spec.members)
    anchors = [joined(upper.like(0), upper).view(spec.lane) for upper in uppers]
    return [_renormalize(spec, end - anchor, tame) for end, anchor in zip(ends, anchors, strict=True)]


def _in_integers(strip: Strip, c: Rows, largest: Rows) -> Rows:
    """Converting a float32 product to a 32-bit count of grid units cuts it toward zero.

    That takes four instructions a product, but on twice the lanes of float64, so it wins where blocks are short.
    Outputs with a NaN or Inf among their factors are left undefined.
    """
    spec, bits, wide = strip.spec, strip.spec.aligned.aligned_bits, strip.spec.arithmetic.acc == FP32
    tops = [_top(strip, top, each, tame=wide) for top, each in zip(largest, c, strict=True)]
    scales = [per_unit(top, bits) for top in tops]
    starts = [(each * scale).convert(I32) for each, scale in zip(c, scales, strict=True)]
    ends = strip.fold(starts, lambda row, total, a, b: total + (a * b * scales[row]).convert(I32), 0, spec.members)
    lowest, special = (binade(exponent, F32) for exponent in (spec.product_range[0], FP32.max_exponent + 1))
    results = []
    for each, top, end in zip(c, tops, ends, strict=True):
        units = end.convert(F32)
        if wide:
            total = units * unit(top, bits)
        else:  # made odd if it is inexact, so that rounding it again rounds once
            sticky = units.convert(I32).differs(end).select(units.bits | 1, units.bits).view(F32)
            total = _renormalize(spec, sticky * unit(top, bits), tame=False)
        # A c that is not finite stays, and so does one without products, whose grid float32 may not reach.
        results.append((top - lowest < special - lowest).select(total, each + 0.0))
    return results


def _with_specials(strip: Strip, c: Rows, largest: Rows, finite: Rows) -> Rows:
    """Rounding toward zero nothing overflows, so a plain sum is NaN or Inf exactly where the hardware's is."""
    results = [Variable(each) for each in finite]
    with strip.function.when((reduce(Value.max, largest) >= strip.spec.packed_special).any()):
        plain = strip.fold(c, lambda _, total, a, b: total + a * b, 0, strip.spec.members)
        for result, each in zip(results, plain, strict=True):
            result.value = (abs(each) < math.inf).select(result.value, each)
    return [result.value for result in results]


def _step_for_step(strip: Strip, c: Rows, largest: Rows) -> Rows:
    spec, step = strip.spec, strip.spec.arithmetic.step
    bits = spec.aligned.aligned_bits
    tops = [_top(strip, top, each, tame=False) for top, each in zip(largest, c, strict=True)]
    scales = [per_unit(top, bits) for top in tops]
    units = [(each * scale).intrinsic("trunc") for each, scale in zip(c, scales, strict=True)]
    if isinstance(step, Grouped):
        units = _add_groups(strip, units, scales, step)
    else:
        units = strip.fold(
            units,
            lambda row, total, a, b: total + (a * b * scales[row]).intrinsic("trunc"),
            0,
            spec.members,
        )
    return [_renormalize(spec, each * unit(top, bits), tame=False) for each, top in zip(units, tops, strict=True)]


def _add_groups(strip: Strip, units: Rows, scales: Rows, step: Grouped) -> Rows:
    """A group's products share their block scales, so their sum is exact, fused or not."""
    totals = [Variable(each) for each in units]
    for start in strip.function.range(0, step.block, step.group):
        sums = strip.fold(strip.zeros(), lambda _, total, a, b: a.intrinsic("fmuladd", b, total), start, step.group)
        for total, group, scale in zip(totals, sums, scales, strict=True):
            total.value += (group * scale).intrinsic("trunc")
    return [total.value for total in totals]


def _top(strip: Strip, largest: Value, c: Value, tame: bool) -> Value:
    """The binade of the block's largest exponent, c and the floor included."""
    spec, lowest = strip.spec, strip.spec.arithmetic.acc.min_exponent
    of_c, floor = finite_binade_of(c, lowest) if spec.step_for_step else binade_of(c), _floor(spec, tame)
    if floor is None:
        of_c, floor = c.equals(0.0).select(of_c.like(0), higher(of_c, binade(lowest, spec.lane))), spec.aligned.floor
    return higher(strip.binades(largest, floor), of_c)


def _floor(spec: KernelSpec, tame: bool) -> int | None:
    """A floor that also covers a subnormal c, where no product can lie below one. A zero c may then count as one."""
    floor, lowest = spec.aligned.floor, spec.arithmetic.acc.min_exponent
    if floor is not None and floor >= lowest:
        return floor
    return lowest if tame or spec.product_range[0] >= lowest else None


def _renormalize(spec: KernelSpec, total: Value, tame: bool) -> Value:
    step, acc = spec.aligned, spec.arithmetic.acc
    if not tame:
        return round_to(total, acc, step.rounding, step.kept_bits(acc)) + 0.0
    kept = (total.bits & -1 << lane_format(spec.lane).fraction_bits - step.result_bits).view(spec.lane)
    # Only a float32 subnormal can lose all its bits here, and leave -0.
    return kept + 0.0 if spec.lane == F32 and step.result_bits < step.aligned_bits else kept
