"""A shortcut for a single row of a, where packing b would cost more than multiplying by it.

It works straight from the staged codes, in float32 lanes, and keeps the sums in registers. That is right only for
ordinary numbers, so it notes the extremes that it meets, and its result is used only if they were ordinary.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mmaemu.arithmetic.formats import FP32, Format
from mmaemu.cpu.jit.codes import as_signed, code_type, decode_short, magnitude_of, shortfall
from mmaemu.cpu.jit.function import Variable
from mmaemu.cpu.jit.rounding import binade, binade_of, per_unit, unit
from mmaemu.cpu.jit.values import F32, I32, U32, Value
from mmaemu.cpu.nvidia_steps import HIGHEST_TAME
from mmaemu.cpu.settings import Staging
from mmaemu.cpu.spec import LOWEST_ORDINARY, KernelSpec
from mmaemu.cpu.strip import UNROLL

# Beside a bf16 operand below 2^24, a zero or subnormal one gives an exponent below LOWEST_ORDINARY.
_LIMIT_EXPONENT = 24


class _Factor(NamedTuple):
    """What is kept of one value of a. The last three are as wide as a code, and repeated to fill 32 bits."""

    value: Value
    exponent: Value  # the field, in its place within a code
    zero: Value  # the largest magnitude if a is zero, else 0: no magnitude up to it gives a product
    flip: Value  # turns the code of b into a positive integer where their product is negative


class OneRow:
    """Writes that code. Making it packs the row, whose codes are contiguous, into `work`."""

    def __init__(self, spec: KernelSpec, a: Value, blocks: Value, work: Value) -> None:
        self.f, self.spec, self.blocks, self.work = a.function, spec, blocks, work
        fmt = self.format = spec.arithmetic.a
        self.block_size = len(_Factor._fields) * spec.members * U32.size
        self.by_fma = spec.one_fma and spec.lane == F32
        self.minds_zeros = self.by_fma or fmt.exponent_bits < FP32.exponent_bits

        biggest = Variable(self.f.constant(code_type(fmt, spec.members), 0))
        for block in self.f.range(0, blocks):
            codes = self.f.load(biggest.value.type, a + block * biggest.value.type.size)
            biggest.value = biggest.value.max(magnitude_of(codes, fmt))
            for index, words in enumerate(self._pack(codes)):
                self.f.store(words, work + block * self.block_size + index * words.type.size)
        self.unusual_a = (biggest.value >= _unusual_magnitude(fmt)).any()

    def advance(self, b: Staging[Value], c: Value, prefetch: Callable[[], None]) -> tuple[Value, Value]:
        """The sums of the panel that starts at `b.codes`, and in which lanes they may be wrong.

        `prefetch` is called once for every UNROLL lines.
        """
        f, spec, fmt = self.f, self.spec, self.format
        sums, biggest = Variable(c), Variable(f.constant(code_type(fmt, spec.columns), 0))
        lowest = binade(max(LOWEST_ORDINARY, 2 * fmt.min_exponent), F32)
        furthest = Variable(c.bits.like(0))  # above `lowest`, which wraps round below it
        for block in f.range(0, self.blocks):
            a, lines = self.work + block * self.block_size, b._replace(codes=b.codes + block * spec.members * b.pitch)
            products_top, negatives = self._survey(a, lines, biggest, prefetch)
            top = products_top.max(binade_of(sums.value))
            if self.by_fma:
                total = self._by_fma(a, lines, sums.value, top, negatives)
            else:
                total, overflows = self._in_integers(a, lines, sums.value, top)
                top = top | overflows.select(top.like(-1), 0)
            furthest.value = furthest.value.max(top - lowest)
            sums.value = (total.bits & -1 << max(FP32.fraction_bits - spec.aligned.result_bits, 0)).view(F32)
        extreme = furthest.value > binade(HIGHEST_TAME, F32) - lowest
        return sums.value, extreme | (biggest.value >= _unusual_magnitude(fmt)) | self.unusual_a

    def _pack(self, codes: Value) -> _Factor:
        spec, fmt = self.spec, self.format
        magnitude, sign = magnitude_of(codes, fmt), 1 << fmt.bits - 1
        nudge = 1 + 2.0**-spec.nudge_bits if self.by_fma else 1
        narrow = (
            (magnitude & -1 << fmt.fraction_bits).max(1 << fmt.fraction_bits),
            magnitude.equals(0).select(codes.like(sign - 1), 0),
            ~codes & sign,
        )
        copies = 0xFFFFFFFF // (2 * sign - 1)
        value = decode_short(codes, fmt) * (nudge * shortfall(fmt, spec.target) ** 2)
        return _Factor(value, *(each.to(U32) * copies for each in narrow))

    def _members(self, a: Value, b: Staging[Value]) -> Iterator[tuple[_Factor, Value]]:
        """A loop over one block: a's factor, spread across the panel, and b's codes."""
        f, spec, codes = self.f, self.spec, code_type(self.format, self.spec.columns)
        line = f.variable(b.codes)
        for member in f.unrolled(spec.members, UNROLL):
            first, apart = a + member * U32.size, spec.members * U32.size
            value, *narrow = (f.load(U32, first + apart * index) for index in range(len(_Factor._fields)))
            spread = (word.repeat(codes.size // U32.size).view(codes) for word in narrow)
            yield _Factor(value.view(F32).repeat(spec.columns), *spread), f.load(codes, line.value)
            line.value += b.pitch

    def _survey(
        self, a: Value, b: Staging[Value], biggest: Variable, prefetch: Callable[[], None]
    ) -> tuple[Value, Value]:
        """The binade of the products' largest exponent, and how many of them are negative.

        A magnitude plus an exponent field is the sum of the two fields, followed by a fraction that cannot carry.
        """
        fmt = self.format
        largest, negatives = (Variable(biggest.value.like(0)) for _ in range(2))
        for index, (factor, codes) in enumerate(self._members(a, b)):
            if index % UNROLL == 0:
                prefetch()
            magnitude = magnitude_of(codes, fmt)
            biggest.value = biggest.value.max(magnitude)
            if self.minds_zeros:
                exponent = magnitude.max(1 << fmt.fraction_bits) + factor.exponent
                exponent = (as_signed(magnitude) > as_signed(factor.zero)).select(exponent, 0)
            else:
                exponent = magnitude + factor.exponent
            largest.value = largest.value.max(exponent)
            negatives.value += (as_signed(codes ^ factor.flip) > as_signed(factor.zero)).to(codes.type)
        fields, offset = largest.value >> fmt.fraction_bits, FP32.bias - 2 * fmt.bias
        fields = fields.max(-offset) if offset < 0 else fields
        return (fields + offset).to(U32) << FP32.fraction_bits, negatives.value

    def _by_fma(self, a: Value, b: Staging[Value], c: Value, top: Value, negatives: Value) -> Value:
        """As the general kernel's one FMA a product."""
        places = FP32.fraction_bits
        anchor = top + (2 * (places - self.spec.aligned.aligned_bits) + 1 << places - 1)
        raised = anchor + negatives.to(U32) + (c < 0.0).to(U32)
        total = Variable(c.intrinsic("fma", 1 + 2.0**-places, raised.view(F32)))
        for factor, codes in self._members(a, b):
            total.value = factor.value.intrinsic("fma", self._finite(codes), total.value)
        return total.value - anchor.view(F32)

    def _in_integers(self, a: Value, b: Staging[Value], c: Value, top: Value) -> tuple[Value, Value]:
        """As the general kernel's integers, and whether c may have taken the sum past 32 bits."""
        bits = self.spec.aligned.aligned_bits
        scale, units = per_unit(top, bits), Variable(self.f.constant(I32.times(c.type.lanes), 0))
        for factor, codes in self._members(a, b):
            units.value += (factor.value * self._finite(codes) * scale).convert(I32)
        room = (1 << 31) - (2 << bits)  # c is less than 2 << bits units
        total = (units.value + (c * scale).convert(I32)).convert(F32) * unit(top, bits)
        return total, (units.value + room).bits > 2 * room

    def _finite(self, codes: Value) -> Value:
        """NaN may come out as a number, which saves instructions."""
        fmt = self.format
        return decode_short(codes, replace(fmt, specials="none") if fmt.specials == "nan" else fmt)


def _unusual_magnitude(fmt: Format) -> int:
    if fmt.specials == "nan":
        return (1 << fmt.bits - 1) - 1
    return min((1 << fmt.exponent_bits) - 1, fmt.bias + _LIMIT_EXPONENT) << fmt.fraction_bits
