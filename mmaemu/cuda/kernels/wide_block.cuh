// One block in the panel of wide.cu, and what its products alone decide: the tops and the counts of negative ones.
#pragma once
#include "wide_panel.cuh"

#define EACH_OUTPUT(i, j, which) \
  EACH(j, kWidth)                \
    EACH(i, kDown)               \
      EACH(which, 2)

constexpr int kRowPairs = ceil_div(kDown, 2);

// A cheap estimate of the tops. Each operand becomes 32 to the power of its exponent, counted from 37 below the largest
// that the warp has on its side of the panel. A sum of 16 products of those is less than 32 times the largest, so its
// exponent reveals the top. Operands further down become 0, which matters only to a top below `lowest_trusted`.
struct Window {
  static constexpr int kHeight = 37;
  // Up to kHighestPeak, products are too small to move a sum of 2^127. From kLowest up, no grid is below 2^-149.
  static constexpr int kHighestPeak = exponent_bits_of((125 - kAlignedBits) / 2, true), kLowest = high_word(-100);
  u32 floors[2];  // of a and of b
  u64 offset;
  int lowest_trusted;
  bool holds;

  INLINE explicit Window(int2 peaks) : holds(max(peaks.x, peaks.y) <= kHighestPeak) {
    floors[0] = in_both_halves(peaks.x - 16 * kHeight - 8), floors[1] = in_both_halves(peaks.y - 16 * kHeight);
    const int base = (peaks.x + peaks.y - 16 * (2 * kHeight + 1)) << 16;
    offset = join(base, base + (51 << 19));  // the low half is of no account
    lowest_trusted = max(base + (kHeight << 20), kLowest);
  }

  // Two bf16 numbers, whose exponent fields are 5 times the height in the window.
  INLINE u32 powers(u32 exponents, bool of_b) const {
    return multiply_add(halves_max(exponents, floors[of_b]), 40, -40 * floors[of_b]);
  }

  // The sum's exponent field is 5 times the two heights, less 127, plus up to 4. The result's fraction means nothing.
  INLINE u32 high_word_of(float sum) const { return (bits_of(sum) * (u64)107374183 + offset) >> 32; }
};

// A block is multiplied in slices, of which each lane takes two neighbours from each eight values, or one from four.
constexpr int kSlice = kBlock % 16 == 0 ? 16 : kBlock % 8 == 0 ? 8 : 4, kPerLane = kSlice / 4;

// It starts `from` values after `base` times 16, and the compiler must know `from`. It serves kWidth of a thread's
// pairs of columns, from `across` on.
template <int kWidth> struct Block {
  using PerOutput = u32[kDown][kWidth][2];
  struct Slice {
    double2 a[kRowPairs][kPerLane];
    double b[kWidth][kPerLane];
  };
  struct Ready {
    PerOutput tops, negatives;
    Slice first;  // read ahead only where registers are to spare
  };

  const WidePanel& panel;
  const int base, from, across;

  INLINE bool has(int k) const { return k >= from && k < from + kBlock; }

  // Show `visit` the number of each stretch of kLength values that the block touches.
  template <int kLength, class Visit> INLINE void each(Visit visit) const {
    EACH(index, ceil_div(kBlock, kLength) + 1)
      if ((from / kLength + index) * kLength < from + kBlock) visit(from / kLength + index);
  }

  INLINE static u32 side(const uint2& both, int which) { return (&both.x)[which]; }

  INLINE void count_negatives(PerOutput& counts) const {
    EACH_OUTPUT(i, j, which) counts[i][j][which] = 0;
    each<16>([&](int word) {
      u32 kept = 0;
      EACH(k, 16) kept |= has(16 * word + k) * 3u << 2 * k;
      const uint2* signs = panel.signs[base + word];
      EACH_OUTPUT(i, j, which) {
        const u32 a = side(signs[pair_of_row(i)], side_of_row(i)), b = side(signs[pair_of_columns(across + j)], which);
        counts[i][j][which] += __popc(a & b & kept);
      }
    });
  }

  // The way that is right for any operands. It leaves two halves: the tops of the even products and of the odd ones.
  INLINE void find_tops(PerOutput& tops) const {
    EACH_OUTPUT(i, j, which) tops[i][j][which] = kLowestTop >> 16;
    each<2>([&](int two) {
      const u32 kept = has(2 * two) * 0xffffu | has(2 * two + 1) * 0xffff0000;
      const uint2* exponents = panel.exponents[2 * base + two / 4] + two % 4;
      EACH_OUTPUT(i, j, which) {
        const u32 a = side(exponents[4 * pair_of_row(i)], side_of_row(i));
        const u32 b = side(exponents[4 * pair_of_columns(across + j)], which);
        tops[i][j][which] = halves_max_of_sums(a & kept, b, tops[i][j][which]);
      }
    });
  }

  INLINE void estimate_tops(PerOutput& tops, const Window& window) const {
    float largest[kRowPairs][kWidth][4];
    each<16>([&](int slice) {
      uint2 a[kRowPairs][2];
      u32 b[kWidth][2];
      EACH(half, 2) {
        const uint2* exponents = panel.exponents[2 * base + 2 * slice + half] + lane_t();
        EACH(i, kRowPairs) {
          const uint2& rows = exponents[4 * pair_of_row(2 * i)];
          a[i][half] = {window.powers(rows.x, false), window.powers(rows.y, false)};
        }
        EACH(j, kWidth) b[j][half] = window.powers(side(exponents[4 * fed_pair(across + j)], lane_g() % 2), true);
      }
      EACH(j, kWidth)
        EACH(i, kRowPairs) {
          float sums[4] = {}, *most = largest[i][j];
          mma_bf16(sums, {a[i][0].x, a[i][0].y, a[i][1].x, a[i][1].y}, b[j][0], b[j][1]);
          EACH(output, 4) most[output] = slice == from / 16 ? sums[output] : fmaxf(most[output], sums[output]);
        }
    });
    EACH_OUTPUT(i, j, which) tops[i][j][which] = window.high_word_of(largest[i / 2][j][i % 2 * 2 + which]);
  }

  INLINE Slice slice(int number) const {
    const double2* values = panel.values + base * WidePanel::entry(0, 16);
    const int lane_k = kPerLane == 1 ? lane_t() : 2 * lane_t();
    const double2* of_a = values + WidePanel::entry(pair_of_row(0), lane_k);
    const double2* of_b = values + WidePanel::entry(fed_pair(across), lane_k & ~1 | lane_g() % 2);
    Slice slice;
    EACH(index, kPerLane) {
      const int k = number * kSlice + index / 2 * 8;
      const bool wanted = kBlock % 4 == 0 || has(k + lane_k);
      EACH(i, kRowPairs) {
        const double2& rows = of_a[WidePanel::entry(8 * i, k + index % 2)];
        slice.a[i][index] = !wanted ? double2{} : kDown > 1 ? rows : double2{(&rows.x)[side_of_row(0)], 0};
      }
      EACH(j, kWidth) {
        const double2& two = of_b[WidePanel::entry(4 * j, k)];
        slice.b[j][index] = wanted ? (&two.x)[kPerLane == 1 ? lane_k % 2 : index % 2] : 0;
      }
    }
    return slice;
  }
};
