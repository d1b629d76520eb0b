"""Grids and roundings on float vectors.

An exponent e is carried as its "binade": the bits of the float 2^e, which order like e and scale by addition.
"""

import math
from functools import reduce

from mmaemu.arithmetic.formats import FP32, FP64, Format
from mmaemu.arithmetic.steps import Rounding
from mmaemu.cpu.jit.values import F32, F64, U32, Type, Value


def lane_format(lane: Type) -> Format:
    return FP32 if lane.bits == 32 else FP64


def binade(exponent: int, lane: Type) -> int:
    fmt = lane_format(lane)
    return exponent + fmt.bias << fmt.fraction_bits


def binade_of(x: Value) -> Value:
    return x.bits & binade(lane_format(x.type).bias + 1, x.type)


def finite_binade_of(x: Value, at_least: int) -> Value:
    """NaN and Inf count as far above any finite sum, yet low enough that their grid's units are normal numbers."""
    ceiling = binade(lane_format(x.type).bias // 2, x.type)
    return _by_halves("min", higher(binade_of(x), binade(at_least, x.type)), ceiling)


def higher(first: Value, second: Value | int) -> Value:
    return _by_halves("max", first, second)


def unit(top: Value, bits: int) -> Value:
    """The power of two that lies `bits` below the binade `top`."""
    return (top - (bits << lane_format(top.type).fraction_bits)).view(Type("float", top.type.bits))


def per_unit(top: Value, bits: int) -> Value:
    """The reciprocal of `unit`."""
    return (binade(lane_format(top.type).bias + bits, top.type) - top).view(Type("float", top.type.bits))


def snap(x: Value, top: Value, bits: int, direction: str) -> Value:
    """Move `x` to a multiple of `unit(top, bits)` by "trunc", "floor" or "roundeven", whatever the mode."""
    return (x * per_unit(top, bits)).intrinsic(direction) * unit(top, bits)


def round_to(x: Value, fmt: Format, rounding: Rounding = "nearest_even", fraction_bits: int | None = None) -> Value:
    """Round once into `fmt`, whatever the mode. What leaves its range is Inf in either rounding."""
    direction = "roundeven" if rounding == "nearest_even" else "trunc"
    rounded = snap(x, finite_binade_of(x, fmt.min_exponent), fraction_bits or fmt.fraction_bits, direction)
    return (abs(rounded) > fmt.largest).select(rounded * math.inf, rounded)


def sum_and_error(x: Value, y: Value) -> tuple[Value, Value]:
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def sticky_add(x: Value, y: Value) -> Value:
    """x + y in float64, made odd if it is inexact, so that rounding it to float32 rounds once."""
    total, error = sum_and_error(x, y)
    toward_zero = total.bits - ((total.bits ^ error.bits) >> 63)
    return error.differs(0.0).select((toward_zero | 1).view(F64), total)


def sticky_sum(terms: list[Value]) -> Value:
    """The same for any number of finite terms."""
    pieces: list[Value] = []  # they add up exactly, do not overlap, and grow in size
    for term in terms:
        for index, piece in enumerate(pieces):
            term, pieces[index] = sum_and_error(term, piece)
        pieces.append(term)
    return reduce(sticky_add, pieces)


def fma(x: Value, y: Value, z: Value) -> Value:
    """IEEE float32 fused multiply-add."""
    if x.function.target.has_fma:
        return x.intrinsic("fma", y, z)
    return sticky_add(x.to(F64) * y.to(F64), z.to(F64)).to(F32)


def _by_halves(operation: str, first: Value, second: Value | int) -> Value:
    """A binade's low half is zero, so 32-bit lanes compare it rightly; before AVX-512 there are no wider ones."""
    return first.view(U32).intrinsic(f"u{operation}", first.like(second).view(U32)).view(first.type)
