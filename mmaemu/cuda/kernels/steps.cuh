// The block steps of arithmetic/blocks.py other than Aligned, on a thread's outputs. `k` is where the block starts.
#pragma once
#include "aligned.cuh"

INLINE void late_add(float (&acc)[kOutputs], const Terms& terms, int k) {
  float chain[kOutputs] = {};
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) aligned_sum(chain, terms, Members<kInnerBlock, 2, kPasses>{k + 2 * pass});
  EACH(output, kOutputs) {
    const float sum = __fadd_rn(chain[output], acc[output]);
    acc[output] = is_fp16(kFormatAcc) ? from_half(to_half(sum)) : sum;
  }
}

// Terms hold value * scale significand as float32, and the scale's exponent. A group's sum needs under 20 bits.
INLINE void grouped_sum(float (&acc)[kOutputs], const Terms& terms, int k) {
  float sums[kInnerBlock][kOutputs] = {};
  int exponents[kInnerBlock][kOutputs];
  EACH(group, kInnerBlock) {
    float sizes[kOutputs] = {};
#pragma unroll 4
    for (int index = 0; index < kGroup; ++index) {
      terms.each_product(k + group * kGroup + index, 0, [&](int output, Term a, Term b) {
        sums[group][output] = __fmaf_rn(a.value, b.value, sums[group][output]);
        sizes[output] = __fmaf_rn(fabsf(a.value), fabsf(b.value), sizes[output]);
      });
    }
    terms.each_product(k, group * kGroup, [&](int output, Term a, Term b) {
      exponents[group][output] = sizes[output] == 0 ? kAbsent : a.exponent + b.exponent;
    });
  }
  EACH(output, kOutputs) {
    int top = max(exponent_of_c(acc[output]), kFloor);
    EACH(group, kInnerBlock) top = max(top, exponents[group][output]);
    double units = 0;
    EACH(group, kInnerBlock)
      units += trunc(sums[group][output] * double_power(max(exponents[group][output] - top, kNoFloor) + kAlignedBits));
    acc[output] = renormalize_anywhere({units, top}, acc[output]);
  }
}

// For an Exact step, a term's exponent is the high word of its value as a float64, which spares a conversion wherever
// its 20 fraction bits are all of it.
INLINE double double_of(Term term) {
  return larger(kFormatA.fraction_bits, kFormatB.fraction_bits) <= 20 ? __hiloint2double(term.exponent, 0) : term.value;
}

INLINE double sum_and_error(double x, double& y) {
  const double sum = __dadd_rn(x, y), from_y = sum - x;
  y = (x - (sum - from_y)) + (y - from_y);
  return sum;
}

// As `sticky_sum` in arithmetic/rounding.py, for finite terms whose plain sum is inexact.
__device__ __noinline__ float exact_sum_anywhere(const Terms& terms, int output, int k, float c) {
  constexpr int kCount = kStep == kExact ? kBlock : 0;
  double pieces[kCount + 1] = {c};
  EACH(index, kCount) {
    double term = double_of(terms.factor(output, k + index, false)) * double_of(terms.factor(output, k + index, true));
    EACH(piece, index + 1) term = sum_and_error(term, pieces[piece]);
    pieces[index + 1] = term;
  }
  double total = pieces[0];
  EACH(index, kCount) {
    const double down = __dadd_rd(total, pieces[index + 1]), up = __dadd_ru(total, pieces[index + 1]);
    total = __double2loint(down) & 1 ? down : up;
  }
  return __dadd_rn(total, 0);
}

// CDNA1's step. The exact sum lies between those rounded down and up, which nearly always give the same float32.
INLINE void exact_sum(float (&acc)[kOutputs], const Terms& terms, int k) {
  double down[kOutputs], up[kOutputs];
  EACH(output, kOutputs) down[output] = up[output] = acc[output];
  EACH(index, kBlock)
    terms.each_product(k, index, [&](int output, Term a, Term b) {
      down[output] = __fma_rd(double_of(a), double_of(b), down[output]);
      up[output] = __fma_ru(double_of(a), double_of(b), up[output]);
    });
  EACH(output, kOutputs) {
    const float c = acc[output];
    acc[output] = __dadd_rn(up[output], 0);
    if (down[output] < up[output] && bits_of(down[output]) != bits_of(acc[output]))
      acc[output] = exact_sum_anywhere(terms, output, k, c);
  }
}

// The step of CUDA cores: one IEEE FMA for each product, in order.
INLINE void fma_chain(float (&acc)[kOutputs], const Terms& terms, int k) {
  EACH(index, kBlock)
    terms.each_product(k, index,
                       [&](int output, Term a, Term b) { acc[output] = __fmaf_rn(a.value, b.value, acc[output]); });
}

INLINE float flush_input(float x, Format format) { return fabsf(x) < float_power(format.min_exponent) ? 0 : x; }
INLINE float flush_result(float x) { return fabsf(x) < 0x1p-126f ? __fmul_rn(x, 0.f) : x; }

template <int kCount> INLINE void tree_sum(float (&sums)[kOutputs], const Terms& terms, int k, int ahead) {
  if constexpr (kCount == 1) {
    terms.each_product(k, ahead,
                       [&](int output, Term a, Term b) { sums[output] = flush_result(__fmul_rn(a.value, b.value)); });
  } else {
    float right[kOutputs];
    tree_sum<kCount / 2>(sums, terms, k, ahead);
    tree_sum<kCount / 2>(right, terms, k, ahead + kCount / 2);
    EACH(output, kOutputs) sums[output] = flush_result(__fadd_rn(sums[output], right[output]));
  }
}

// CDNA2's step. Terms hold float32 values, already flushed.
INLINE void pairwise_sum(float (&acc)[kOutputs], const Terms& terms, int k) {
  float sums[kOutputs];
  tree_sum<kStep == kPairwise ? kBlock : 1>(sums, terms, k, 0);
  EACH(output, kOutputs) acc[output] = flush_result(__fadd_rn(sums[output], flush_input(acc[output], kFormatAcc)));
}

// Floor x, which is below 2^(grid + 51), to a multiple of 2^grid. A zero comes out as +0.
INLINE double floor_to(double x, int grid) {
  const double anchor = 1.5 * double_power(grid + 52);
  return __dadd_rn(__dadd_rd(x, anchor), -anchor);
}

using Lane = Members<kInnerBlock, 1, kLanes>;

// The second stage of CDNA3's step: the products' sum meets c.
INLINE float meet_c(AlignedSum products, float c) {
  const int c_exponent = max(exponent_of(c), kFormatAcc.min_exponent), top = max(products.top, c_exponent);
  const double kept = c_exponent < top - kDropCBelow ? 0 : c;
  const double sum = floor_to(products.units * double_power(products.top - kAlignedBits), top - kSumBits) +
                     floor_to(kept, top - kAlignedBits);
  return is_finite(c) ? (float)floor_to(sum, max(exponent_of(sum), -126) - (kSumBits - 1)) : c;
}

__device__ __noinline__ float staged_sum_anywhere(const Terms& terms, int output, int k, float c) {
  AlignedSum lanes[kLanes], joined = {0, kNoFloor};
  EACH(lane, kLanes) {
    lanes[lane] = align_anywhere(terms, output, Lane{k + lane}, kNoFloor, 0x1p128);
    joined.top = max(joined.top, lanes[lane].top);
  }
  EACH(lane, kLanes)
    joined.units += floor(lanes[lane].units * double_power(max(lanes[lane].top - joined.top, kNoFloor)));
  return is_finite(joined.units) ? meet_c(joined, c) : __fadd_rn(c, joined.units);
}

// CDNA3's step.
INLINE void staged_sum(float (&acc)[kOutputs], const Terms& terms, int k) {
  int tops[kLanes][kOutputs];
  Units units[kLanes][kOutputs];
  EACH(lane, kLanes) {
    largest_exponents(tops[lane], terms, Lane{k + lane});
    align(units[lane], tops[lane], terms, Lane{k + lane});
  }
  EACH(output, kOutputs) {
    int top = kNoFloor;
    bool ordinary = true;
    EACH(lane, kLanes) {
      top = max(top, tops[lane][output]);
      ordinary &= is_ordinary(tops[lane][output]) || tops[lane][output] < kNoFloor;
    }
    Either<(kBlock < kTermsPerInt), int, i64> joined = 0;
    EACH(lane, kLanes) {
      const int below = min(top - tops[lane][output], 8 * (int)sizeof(Units) - 1);
      if (tops[lane][output] >= kNoFloor) joined += units[lane][output] >> below;
    }
    if (ordinary) acc[output] = meet_c({(double)joined, top}, acc[output]);
    else acc[output] = staged_sum_anywhere(terms, output, k, acc[output]);
  }
}
