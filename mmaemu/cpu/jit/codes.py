"""Vectors of codes to float32 and back, generated from a Format."""

import math

from mmaemu.arithmetic.formats import FP16, FP32, Format
from mmaemu.cpu.jit.target import Target
from mmaemu.cpu.jit.values import F16, F32, I16, U32, Type, Value, unsigned


def code_type(fmt: Format, lanes: int) -> Type:
    return unsigned(8 * fmt.size, lanes)


def magnitude_of(codes: Value, fmt: Format) -> Value:
    """The exponent field followed by the fraction."""
    return codes >> fmt.ignored_bits & (1 << fmt.exponent_bits + fmt.fraction_bits) - 1


def is_negative(codes: Value, fmt: Format) -> Value:
    return as_signed(codes << 8 * fmt.size - fmt.bits) < 0


def decode(codes: Value, fmt: Format) -> Value:
    """The exact values, as float32. No arithmetic here meets a subnormal, which some processors are slow at."""
    factor = shortfall(fmt, codes.function.target)
    return decode_short(codes, fmt) if factor == 1 else decode_short(codes, fmt) * factor


def shortfall(fmt: Format, target: Target) -> float:
    """The power of two by which `decode_short` falls short."""
    return 2.0 ** (FP16.bias - fmt.bias) if _fits_fp16(fmt, target) else 1.0


def decode_short(codes: Value, fmt: Format) -> Value:
    if fmt.exponent_bits == FP32.exponent_bits:
        bits = (codes & -1 << fmt.ignored_bits).to(U32) << 31 + fmt.signed - fmt.bits
        if fmt.fraction_bits == 0:  # E8M0 has a number where float32 has zero, and NaN where it has Inf
            bits = (codes.equals(0) | codes.equals(0xFF)).select(bits | 1 << 22, bits)
        return bits.view(F32)
    return _through_fp16(codes, fmt) if _fits_fp16(fmt, codes.function.target) else _by_fields(codes, fmt)


def encode(x: Value, fmt: Format) -> Value:
    """Round float32 to nearest-even, in the default mode. One-byte formats saturate first."""
    magnitude = abs(x).bits
    is_nan = magnitude > _float32_bits(math.inf)
    if fmt.fraction_bits == FP32.fraction_bits:
        return is_nan.select(magnitude.like(fmt.nan_code or 0), x.bits)
    # Whatever reaches the next binade has the code of Inf.
    magnitude = magnitude.min(_float32_bits(fmt.largest) if fmt.size == 1 else fmt.max_exponent + 128 << 23)
    dropped = 23 - fmt.fraction_bits
    rebiased = magnitude - (FP32.bias - fmt.bias << 23)
    codes = rebiased + (rebiased >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    if fmt.bias != FP32.bias:
        anchor = 2.0 ** (fmt.min_exponent + dropped)  # its last place is the smallest subnormal
        subnormal = (magnitude.view(F32) + anchor).bits - _float32_bits(anchor)
        codes = (magnitude < _float32_bits(2.0**fmt.min_exponent)).select(subnormal, codes)
    signed = codes | x.bits >> 31 << fmt.bits - fmt.ignored_bits - 1
    codes = codes.equals(0).select(codes, signed) if fmt.specials == "fnuz" else signed
    return is_nan.select(codes.like(fmt.nan_code or 0), codes << fmt.ignored_bits).to(code_type(fmt, 1))


def _fits_fp16(fmt: Format, target: Target) -> bool:
    narrower = fmt.exponent_bits < FP16.exponent_bits
    return target.converts_fp16 and (narrower or (fmt.exponent_bits == FP16.exponent_bits and fmt.specials == "ieee"))


def _through_fp16(codes: Value, fmt: Format) -> Value:
    """With its fields in fp16's places, a code is its value times a power of two, subnormals included."""
    unused = 8 * fmt.size - fmt.bits
    sign_extended = as_signed(codes << unused).to(I16) >> unused
    mask = fmt.signed << 15 | 0x7FFF >> FP16.exponent_bits - fmt.exponent_bits
    shift = FP16.fraction_bits - fmt.fraction_bits
    word = sign_extended << shift
    if fmt.specials == "nan" and fmt.signed and fmt.exponent_bits == FP16.exponent_bits - 1:
        # The exponent's top bit is a copy of the sign. Adding one carries into it only from NaN.
        return (word ^ (word + (1 << shift) & 0x4000)).view(F16).to(F32)
    word &= mask
    if fmt.specials in ("nan", "fnuz"):
        word = _is_nan(codes, fmt).select(word.like(-1), word)
    return word.view(F16).to(F32)


def _by_fields(codes: Value, fmt: Format) -> Value:
    magnitude = magnitude_of(codes, fmt).to(U32)
    fields = magnitude << 23 - fmt.fraction_bits
    normal = (fields + (FP32.bias - fmt.bias << 23)).view(F32)
    bits = (magnitude < 1 << fmt.fraction_bits).select(normal + normal - 2.0**fmt.min_exponent, normal).bits
    if fmt.specials == "ieee":
        bits = (fields >= (1 << fmt.exponent_bits) - 1 << 23).select(fields | 0xFF << 23, bits)
    elif fmt.specials != "none":
        bits = _is_nan(codes, fmt).select(bits.like(0x7FFFFFFF), bits)
    return (bits | codes.to(U32) >> fmt.bits - 1 << 31 if fmt.signed else bits).view(F32)


def as_signed(codes: Value) -> Value:
    return codes.view(codes.type._replace(kind="signed"))


def _is_nan(codes: Value, fmt: Format) -> Value:
    """For the formats without Inf."""
    return (codes if fmt.specials == "fnuz" else magnitude_of(codes, fmt)).equals(fmt.nan_code or 0)


def _float32_bits(number: float) -> int:
    """Of a positive normal number, or Inf."""
    if math.isinf(number):
        return 0xFF << 23
    fraction, exponent = math.frexp(number)
    return (exponent + 125 << 23) + int(math.ldexp(fraction, 24))
