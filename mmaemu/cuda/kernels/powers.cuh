// The largest exponent E of a block's products, found by a matrix product. Each nonzero operand is replaced by a bf16
// "power" whose bit pattern is linear in its exponent e, with so steep a slope that the largest product decides the
// sum's pattern, however that is rounded. Below, a pattern is counted in binades: its exponent field, with a fraction.
// Multiplying adds two patterns and takes off the bias, 127.
//
// Operands come as fp16, whose exponent field f = e + 15 lies at bit 10. That of bf16 lies at bit 7.
//
// E4M3 alone, e from -6 to 8. The fp16 field, read in place as bf16, is the pattern 8 f: a slope of 8.
//   A product's pattern is 8 (E + 30) - 127 = 8 (E + 14) + 1, and 32 equal products add 5. So the sum's field is
//   8 (E + 14) + 1 to 6, and its upper five bits are E + 14.
// With E5M2, e from -14 to 15. E has 59 values and float32 254 binades, which allows a slope of 4.25 = 17 / 4.
//   In bf16's units of 2^-7 that is 17 * 32 f, or (f << 10 >> 5) * 17, and 7648 units are 59.75 binades. A product's
//   pattern is 4.25 (E + 30) + 2 * 59.75 - 127 = 4.25 (E + 28) + 1, so that the smallest is still a normal number.
//   Only 16 products are added at a time, for at most 4 more. A pattern is up to 0.09 below the logarithm of its
//   number, so a product of two comes out up to 0.18 high. The sum's pattern is 4.25 (E + 28) + 1 to 5.18.
#pragma once
#include "gemm.cuh"

constexpr bool kHasE5M2 = kFormatA.exponent_bits == 5 || kFormatB.exponent_bits == 5;

// What a sum of 0 reads as: the E of a block with no nonzero product. It is below every real E, -12 or -28.
constexpr int kEmptyExponent = kHasE5M2 ? -29 : -14;

// Of both halves of a word: 0x0400 is fp16's exponent bit, and 0x7c00 its field. Subnormals count as the least normal.
INLINE u32 powers_of(u32 halves, Format format) {
  const u32 fields = halves_at_least(halves, (format.min_exponent + 15) * 0x04000400) & 0x7c007c00;
  return (kHasE5M2 ? (fields >> 5) * 17 + 7648 * 0x10001 : fields) & halves_nonzero_mask(halves);
}

// For E4M3 alone, the sum's upper half is an fp16 number with the field E + 14, so of exponent E - 1, or 0 for an empty
// block. Widening that spares the integer pipe, which is the busiest.
constexpr int kWidenedOffset = -1;

// A number of exponent E + offset, with any fraction: the pattern over its slope, with the bias put right.
// With E5M2, the pattern over 4.25 is E + 28 + 0.235 to 1.219. A margin of 0.23 brings that between two whole numbers.
INLINE float top_of(float power_sum, int offset) {
  if (!kHasE5M2 && offset == kWidenedOffset) return upper_half_of(bits_of(power_sum));
  if (!kHasE5M2) return as_float((bits_of(power_sum) >> 3) + ((127 - 14 + offset) << 23));
  constexpr u32 kOverSlope = (1 << 16) / 4.25, kMargin = 0.23 * (1 << 23);
  return as_float(upper_bits_of(bits_of(power_sum)) * kOverSlope + (((127 - 28 + offset) << 23) - kMargin));
}
