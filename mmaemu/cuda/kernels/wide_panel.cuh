// The operands of wide.cu in shared memory. Each has three forms: a float64, an exponent, and two bits for its sign.
#pragma once
#include "doubles.cuh"

constexpr int kOctets = ceil_div(kChunks * kPerChunk, 8);

// An exponent takes 16 bits, and those of a and b add up to the upper half of a top. A zero has 0, so its products
// count as below 2^-255: less than any c, and less than any product that could leave a trace in the result.
INLINE constexpr int exponent_bits_of(int exponent, bool of_b) { return (exponent + 512) * 16 - (of_b ? 0 : 8); }
INLINE constexpr u32 in_both_halves(u32 bits) { return bits * 0x10001; }

struct WidePanel {
  // The padding keeps both the loads of a fragment and the stores of neighbouring chunks clear of each other's banks.
  static constexpr int kSkew = kChunks <= 2 ? 4 : kChunks <= 4 ? 2 : 1;
  static constexpr int kPlane = ceil_div(kLinePairs * (kPerChunk + 1), 8) * 8 + kSkew;

  // For a, an entry has one value of K from both lines. For b, it has two values from one line, the lines in turn.
  double2 values[ceil_div(8 * kOctets, kPerChunk) * kPlane];
  // Each pair of lines has four entries, with two exponents from either line.
  uint2 exponents[kOctets][4 * kLinePairs + 4];
  // In a, the lower bit marks a positive value and the upper a negative one. In b they trade places.
  uint2 signs[ceil_div(kOctets, 2)][kLinePairs + 1];
  Notes peaks;  // the largest exponent, in the bits of b, and kInfinitePeak for Inf or NaN
  static constexpr int kInfinitePeak = exponent_bits_of(256, true);

  INLINE static int entry(int pair, u32 k) { return k / kPerChunk * kPlane + pair * (kPerChunk + 1) + k % kPerChunk; }
};

// Turns one line's chunk into those forms, two values at a time from last to first.
class WideChunk {
  const uint4 codes;
  const Format format;
  const bool of_b;
  const Fields scale;
  u32 present[ceil_div(kPerChunk, 8)] = {}, sign_bits = 0, highest = 0;

  INLINE float value(int k) const {
    const u32 word = word_of(codes, k * kSize / 4), index = k % (4 / kSize);
    if (kSize > 1 || format.specials == kFnuz || format.specials == kNoSpecials)
      return is_bf16(format) && index ? as_float(word & 0xffff0000) : decode(word >> 8 * kSize * index, format);
    const u32 halves = format.specials == kIeee ? halves_from_e5m2(word, index / 2) : halves_from_e4m3(word, index / 2);
    return index % 2 ? upper_half_of(halves) : from_half(halves);
  }

  // 1 if finite and not zero. The integer pipe is the busier, so this stays off it.
  INLINE static u32 presence(float x) {
    return bits_of(__fmul_ru(__saturatef(__fmaf_rn(fabsf(x), 0, fabsf(x))), 0x1p-149f));
  }

  // The last bit of a is the nudge.
  INLINE double widen(float x) const {
    if (of_b && !kScaleBlock) return x;
    const int high = __double2hiint(kScaleBlock ? x * (scale.is_nan ? not_a_number() : 1) : x);
    return __hiloint2double(high + (scale.is_nan ? 0 : scale.exponent << 20) * presence(x), of_b ? 0 : presence(x));
  }

  // All ones in each half that is present. Where nothing else needs `presence`, Inf and NaN may count too.
  INLINE u32 present_halves(int k) const {
    if (kSize == 2 && of_b && !kScaleBlock) return halves_not_zero(word_of(codes, k / 2));
    return presence(value(k)) * 0xffff + presence(value(k + 1)) * 0xffff0000;
  }

  INLINE static u32 halves_not_zero(u32 halves) {
    asm("set.neu.u32.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0));
    return halves;
  }

 public:
  using Signs = Either<kSize == 1, u32, Either<kSize == 2, u16, u8>>;
  struct Two {
    double2 values;
    u32 exponents;
  };

  INLINE WideChunk(const ChunkPair& chunks, int line, const Origin& origin, bool of_b, Format format)
      : codes(chunks.codes[line]),
        format(format),
        of_b(of_b),
        scale(kScaleBlock ? scale_of(chunks, line, origin) : Fields{}) {}

  INLINE Two take(int k) {
    const u32 low = bits_of(value(k)), high = bits_of(value(k + 1)), mask = present_halves(k);
    const u32 as_bf16 = is_bf16(format) ? word_of(codes, k / 2) : __byte_perm(low, high, 0x7632);
    const int least = of_b ? kMinExponentB : kMinExponentA;
    const u32 fields = halves_at_least(as_bf16 >> 3 & 0x0ff00ff0, in_both_halves((least + 127) * 16));
    highest = halves_max(highest, fields);
    present[k / 8] = 16 * present[k / 8] + (mask & 0x10001);
    sign_bits = __funnelshift_l(low, __funnelshift_l(high, sign_bits, 2), 2);
    const u32 exponents = fields + in_both_halves(exponent_bits_of(scale.exponent - 127, of_b));
    return {{widen(value(k)), widen(value(k + 1))}, exponents & mask};
  }

  INLINE Signs signs() const {
    u32 all = 0;
    EACH(octet, ceil_div(kPerChunk, 8)) all |= (present[octet] | present[octet] >> 14) << 16 >> 16 * (1 - octet);
    const u32 negative = sign_bits >> 1 & all;
    return of_b ? 2 * all - negative : all + negative;
  }

  INLINE int peak() const {
    const int field = max(highest & 0xffff, highest >> 16);
    return field == 0xff0 ? WidePanel::kInfinitePeak : field + exponent_bits_of(scale.exponent - 127, true);
  }
};

INLINE void stage_side(WidePanel& panel, const ChunkPair& chunks, const Origin& origin, bool of_b, Format format) {
  WideChunk upper(chunks, 0, origin, of_b, format), lower(chunks, 1, origin, of_b, format);
  const u32 first = chunks.chunk * kPerChunk;
  double2* values = panel.values + WidePanel::entry(chunks.pair, first);
  EACH(from_last, kPerChunk / 4) {
    const int quad = kPerChunk - 4 - 4 * from_last;
    uint2 exponents[2];
    EACH(back, 2) {
      const int k = quad + 2 - 2 * back;
      const auto [x, of_x] = upper.take(k);
      const auto [y, of_y] = lower.take(k);
      values[k] = of_b ? x : double2{x.x, y.x};
      values[k + 1] = of_b ? y : double2{x.y, y.y};
      exponents[1 - back] = {of_x, of_y};
    }
    (uint4&)panel.exponents[first / 8 + quad / 8][4 * chunks.pair + (first + quad) % 8 / 2] = {
        exponents[0].x, exponents[0].y, exponents[1].x, exponents[1].y};
  }
  auto* signs = (WideChunk::Signs*)&panel.signs[first / 16][chunks.pair] + first % 16 / kPerChunk;
  signs[0] = upper.signs(), signs[kSize] = lower.signs();
  panel.peaks.of[chunks.pair][chunks.chunk] = max(upper.peak(), lower.peak());
}
