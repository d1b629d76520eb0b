"""Decoding one block of one panel into the values, exponents and sign planes that the steps read."""

import math
from collections.abc import Callable
from typing import Literal

from mmaemu.arithmetic.formats import Format
from mmaemu.cpu.jit.codes import code_type, decode, decode_short, is_negative, magnitude_of, shortfall
from mmaemu.cpu.jit.function import Variable
from mmaemu.cpu.jit.halves import as_quarters, joined
from mmaemu.cpu.jit.values import U32, Value
from mmaemu.cpu.settings import Staging
from mmaemu.cpu.spec import KernelSpec


def pack_block(
    spec: KernelSpec,
    side: Literal["a", "b"],
    staging: Staging[Value],
    k: Value,
    lane: Value,
    out: Value,
    for_each_line: Callable[[], None] = lambda: None,
) -> None:
    """Pack the block that starts at line `k`, for the panel that starts at row or column `lane`."""
    f, arithmetic = out.function, spec.arithmetic
    packing, fmt = (spec.a, arithmetic.a) if side == "a" else (spec.b, arithmetic.b)
    lanes, plane_bits = packing.value.lanes, spec.exponent.bits
    sets, dealt = spec.needs.sets, spec.needs.dealt

    def read(origin: Value, fmt: Format, position: Value) -> Value:
        return f.load(code_type(fmt, lanes), origin + lane * fmt.size + (k + position) * staging.pitch)

    def store_narrow(value: Value, address: Value) -> None:
        f.store(_spread_a(spec, value) if side == "a" else _spread_b(spec, value), address)

    for index in f.unrolled(sets, 1):
        start = out + index * packing.set_size
        for first in f.range(0, spec.members, plane_bits):
            nonzeros, signs = (Variable(f.constant(spec.exponent.times(lanes), 0)) for _ in range(2))
            for member in f.range(first, (first + plane_bits).min(spec.members)):
                position = (member // dealt * sets + index) * dealt + member % dealt
                code, scale = read(staging.codes, fmt, position), None
                if arithmetic.scale:
                    scale = read(staging.scales, arithmetic.scale, position)
                for_each_line()
                value = _value(spec, side, code, scale)
                f.store(value, start + member * packing.value.size)
                if packing.exponent_count:
                    nonzero, exponent = _exponent(spec, fmt, code, scale)
                    if spec.method == "integers":
                        exponent = (abs(value) < math.inf).select(exponent, spec.packed_special)
                    store_narrow(exponent, start + packing.exponents_at + member * packing.exponent.size)
                    for plane, flag in ((nonzeros, nonzero), (signs, is_negative(code, fmt))):
                        plane.value = plane.value + plane.value + flag.to(spec.exponent)
            if packing.plane_count:
                pair = start + packing.planes_at + first // plane_bits * (2 * packing.exponent.size)
                store_narrow(nonzeros.value & ~signs.value, pair)
                store_narrow(nonzeros.value & signs.value, pair + packing.exponent.size)


def _spread_a(spec: KernelSpec, narrow: Value) -> Value:
    """32 bits for each row. They repeat its own exponent or plane, and then its partner's if it has one."""
    copies, partner = range(U32.bits // spec.exponent.bits), spec.rows_together - 1
    return narrow.shuffle(narrow, [row | copy & partner for row in range(narrow.type.lanes) for copy in copies])


def _spread_b(spec: KernelSpec, narrow: Value) -> Value:
    """The one-FMA method widens these by joining halves, so it gets them in the order for that."""
    if not spec.one_fma:
        return narrow
    placed = as_quarters(narrow)
    return placed if spec.rows_together == 1 else joined(placed, placed)


def _value(spec: KernelSpec, side: Literal["a", "b"], code: Value, scale: Value | None) -> Value:
    arithmetic = spec.arithmetic
    fmt = arithmetic.a if side == "a" else arithmetic.b
    if spec.needs.flushes:
        value = decode(code, fmt)
        return (abs(value) < 2.0**fmt.min_exponent).select(value.like(0.0), value)
    value = decode_short(code, fmt).to(spec.lane)
    if arithmetic.scale and scale is not None:
        value *= decode(scale, arithmetic.scale).to(spec.lane)
    if side == "b":
        return value
    # Only products matter, so a, which is decoded less often, makes up what both fall short by.
    nudge = 1 + 2.0**-spec.nudge_bits if spec.one_fma else 1
    return value * (nudge * shortfall(arithmetic.a, spec.target) * shortfall(arithmetic.b, spec.target))


def _exponent(spec: KernelSpec, fmt: Format, code: Value, scale: Value | None) -> tuple[Value, Value]:
    """Whether each operand is nonzero, and its packed exponent."""
    arithmetic, magnitude = spec.arithmetic, magnitude_of(code, fmt)
    nonzero = magnitude.differs(0)
    offset = spec.span - spec.exponent_range(fmt)[0]
    if not spec.needs.own_exponents:
        exponent = code.function.constant(spec.exponent.times(code.type.lanes), offset)
    else:
        exponent = _field(magnitude, fmt).to(spec.exponent) + (offset - fmt.bias)
        # Widening makes subnormals normal: each leading zero then lowers the exponent.
        for zeros in range(min(fmt.fraction_bits, fmt.min_exponent - arithmetic.min_exponent(fmt))):
            exponent -= (magnitude < 1 << fmt.fraction_bits - zeros).to(spec.exponent)
    if arithmetic.scale and scale is not None:
        magnitude = magnitude_of(scale, arithmetic.scale)
        exponent += _field(magnitude, arithmetic.scale).to(spec.exponent) - arithmetic.scale.bias
        if arithmetic.scale.fraction_bits:
            nonzero &= magnitude.differs(0)
    return nonzero, nonzero.select(exponent, 0)


def _field(magnitude: Value, fmt: Format) -> Value:
    """The biased exponent, with subnormals in the lowest normal binade."""
    return (magnitude >> fmt.fraction_bits).max(fmt.min_exponent + fmt.bias)
