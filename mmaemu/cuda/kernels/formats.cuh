// Number formats as data, as in arithmetic/formats.py. With a constant Format these functions fold to a few steps.
#pragma once
#include "generated/Format.h"
#include "ptx.cuh"

INLINE constexpr bool is_fp32(Format format) { return format.fraction_bits == 23; }
INLINE constexpr bool is_fp16(Format format) { return format.size == 2 && format.exponent_bits == 5; }
INLINE constexpr bool is_bf16(Format format) { return format.size == 2 && format.exponent_bits == 8; }

// A finite value is significand * 2^(exponent - fraction_bits).
struct Fields {
  bool negative, is_nan, is_infinite;
  int significand, exponent;
};

INLINE Fields split(u32 code, Format format) {
  const int width = format.exponent_bits + format.fraction_bits;
  const u32 ones = (1u << width) - 1, magnitude = code >> format.ignored_bits & ones;
  const int field = magnitude >> format.fraction_bits, fraction = magnitude & ((1u << format.fraction_bits) - 1);
  const bool negative = format.is_signed && code >> format.ignored_bits >> width & 1;
  const bool top = format.specials == kIeee && field == (1 << format.exponent_bits) - 1;
  const bool is_nan = (top && fraction) || (format.specials == kNanOnly && magnitude == ones) ||
                      (format.specials == kFnuz && negative && !magnitude);
  const int leading = field || !format.fraction_bits;
  return {negative, is_nan, top && !fraction, leading << format.fraction_bits | fraction,
          max(field - format.bias, format.min_exponent)};
}

INLINE float decode(u32 code, Format format) {
  if (format.exponent_bits == 8 && format.is_signed)
    return as_float(code >> format.ignored_bits << (23 - format.fraction_bits));
  if (is_fp16(format)) return from_half(code);
  if (format.size == 1 && format.specials == kIeee) return from_half(halves_from_e5m2(code, false));
  if (format.is_signed && format.specials == kNanOnly) return from_half(halves_from_e4m3(code, false));
  const Fields fields = split(code, format);
  const float finite = format.fraction_bits ? fields.significand * float_power(fields.exponent - format.fraction_bits)
                                            : as_float(max(code << 23, 1 << 22));  // E8M0 ends in a float32 subnormal
  const float magnitude = fields.is_nan ? not_a_number() : fields.is_infinite ? infinity() : finite;
  return fields.negative ? -magnitude : magnitude;
}

// Saturate, then round once to nearest-even. A float32 may only go into a format of a narrower range.
template <class Real> INLINE u32 encode_saturated(Real x, Format format) {
  const Real magnitude = fmin(fabs(x), (Real)format.largest);
  const int exponent = max(exponent_of(magnitude), format.min_exponent), shift = format.fraction_bits - exponent;
  // The leading bit, and any carry from rounding, add to the exponent field.
  const u32 code = ((exponent - format.min_exponent) << format.fraction_bits) + nearest_integer(magnitude, shift);
  const u32 negative = is_negative(x) && (code || format.specials != kFnuz);
  return x != x ? format.nan_code
                : (negative << (format.exponent_bits + format.fraction_bits) | code) << format.ignored_bits;
}

INLINE u32 load_code(const u8* address, int size) {
  return size == 4 ? __ldg((const u32*)address) : size == 2 ? __ldg((const u16*)address) : __ldg(address);
}

INLINE void store_code(u8* address, int size, u32 code) {
  if (size == 4) *(u32*)address = code;
  else if (size == 2) *(u16*)address = code;
  else *address = code;
}

// Up to 16 bytes of codes that lie `stride` bytes apart, padded with +0.
template <int kSize> INLINE uint4 gather_chunk(const u8* first, i64 stride, int count) {
  uint4 words = {};
#pragma unroll 1
  for (int word = count > 0 ? 0 : 4; word < 4; ++word) {
    u32 codes = 0;
    EACH(within, 4 / kSize) {
      const int index = word * (4 / kSize) + within;
      if (index < count) codes |= load_code(first + index * stride, kSize) << 8 * kSize * within;
    }
    words = {words.y, words.z, words.w, codes};
  }
  return words;
}
