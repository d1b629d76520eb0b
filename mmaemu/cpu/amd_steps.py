"""The Exact, Pairwise and Staged steps. They run in the default mode, on one row at a time."""

import math
from functools import reduce
from operator import or_

from mmaemu.arithmetic.blocks import NO_FLOOR
from mmaemu.arithmetic.formats import FP32
from mmaemu.arithmetic.steps import Exact, Pairwise, Staged
from mmaemu.cpu.jit.function import Variable
from mmaemu.cpu.jit.rounding import binade, finite_binade_of, higher, per_unit, snap, sticky_sum, unit
from mmaemu.cpu.jit.values import F32, F64, Value
from mmaemu.cpu.strip import Strip


def exact(strip: Strip, c: Value, step: Exact) -> Value:
    """float64 nearly always holds the sum. Only when an addition was inexact are the terms added again, in pieces."""
    f, terms = strip.function, [c, *_products(strip, step.block)]
    plain, doubts = c, []
    for term in terms[1:]:
        total = plain + term
        doubts.append((total - plain).differs(term) | (total - term).differs(plain))
        plain = total
    inexact, result = reduce(or_, doubts), Variable(plain)
    with f.when(inexact.any()):
        result.value = (inexact & (abs(plain) < math.inf)).select(sticky_sum(terms), plain)
    return (result.value + 0.0).to(F32).to(F64)


def pairwise(strip: Strip, c: Value, step: Pairwise) -> Value:
    def flush(x: Value) -> Value:
        return (abs(x) < 2.0**FP32.min_exponent).select((x.bits & 1 << 31).view(F32), x)

    # Sums of products are multiples of the smallest product. Where that is normal, nothing is there to flush.
    a, b = strip.spec.arithmetic.a, strip.spec.arithmetic.b
    underflows = a.min_exponent - a.fraction_bits + b.min_exponent - b.fraction_bits < FP32.min_exponent
    level = _products(strip, step.block)
    while True:
        level = [flush(each) for each in level] if underflows else level
        if len(level) == 1:
            break
        level = [left + right for left, right in zip(level[0::2], level[1::2], strict=True)]
    total = level[0] + (abs(c) < 2.0**FP32.min_exponent).select(c.like(0.0), c)
    return flush(total) if underflows else total


def staged(strip: Strip, c: Value, step: Staged) -> Value:
    summed, products_top = _staged_products(strip, step)
    c_top = finite_binade_of(c, FP32.min_exponent)
    top = higher(products_top, c_top)
    if step.drop_c_below is not None:
        c = (c_top.view(F64) < unit(top, step.drop_c_below)).select(c.like(0.0), c)
    total = snap(summed, top, step.sum_bits, "floor") + snap(c, top, step.aligned_bits, "floor") + 0.0
    return snap(total, finite_binade_of(total, FP32.min_exponent), step.sum_bits - 1, "floor").to(F32).to(F64)


def _staged_products(strip: Strip, step: Staged) -> tuple[Value, Value]:
    """The products' sum, and the binade of their largest exponent."""
    if step.lanes == 1:
        return _lane_sum(strip, step)
    f, type_ = strip.function, strip.spec.b.value
    sums, total = f.array(type_, step.lanes), Variable(strip.zeros()[0])
    top = Variable(total.value.bits.like(binade(NO_FLOOR, F64)))
    for lane in f.range(0, step.lanes):
        lane_sum, lane_top = _lane_sum(strip.set(lane), step)
        f.store(lane_sum, sums + lane * type_.size)
        top.value = higher(top.value, lane_top)
    for lane in f.range(0, step.lanes):
        total.value += snap(f.load(type_, sums + lane * type_.size), top.value, step.aligned_bits, "floor")
    return total.value, top.value


def _lane_sum(strip: Strip, step: Staged) -> tuple[Value, Value]:
    top = strip.binades(strip.largest_exponents()[0], floor=None)
    scale = per_unit(top, step.aligned_bits)

    def add(_: int, total: Value, a: Value, b: Value) -> Value:
        product = a * b
        if strip.spec.product_range[1] >= FP32.max_exponent:
            product = (abs(product) >= 2.0 ** (FP32.max_exponent + 1)).select(product * math.inf, product)
        return total + (product * scale).intrinsic("trunc")

    return strip.fold(strip.zeros(), add, 0, strip.spec.members)[0] * unit(top, step.aligned_bits), top


def _products(strip: Strip, count: int) -> list[Value]:
    return [a[0] * b for a, b in map(strip.factors, range(count))]
