// Executes the stages of arithmetic/epilogue.py. epilogue.py turns them into the codes used here.
#pragma once
#include "generated/Ending.h"
#include "matrix.cuh"

INLINE float round_to_fp16(float y) { return from_half(to_half(y)); }
INLINE float round_to_bf16(float y) { return as_float((u32)to_bf16(y) << 16); }
INLINE float zero_with_scales(float y, float a, float b) { return __fmul_rn(a, b) == 0 ? 0 : y; }

// The ending, on one member of the batch. It comes as rounds, whose slots epilogue.py describes.
struct Epilogue {
  const Format& bias_format;
  const Matrix bias, scale_result;

  // `a` has the scale of each of the strip's rows, and `b` that of its column. Each choice is made once a strip.
  template <int kLength>
  INLINE void apply(const Round& round, float (&y)[kLength], Strip strip, const float* a, const float* b) const {
    static_assert(kActionCount == 7 && kAddendCount == 4 && kRoundingCount == 3, "each needs its case here");
    const auto set = [&](auto value) {
      EACH(down, kLength) y[down] = value(down);
    };
    float biases[kLength], results[kLength];
    // Even a slot that is skipped costs a jump, so neighbours are skipped together.
    if (round.has_head) {
      if (round.reads_bias) bias.read(biases, strip, bias_format);
      if (round.has_rare_head) {
        if (round.reads_result) scale_result.read(results, strip);
        if (round.addend == kScaledBias)
          EACH(down, kLength) biases[down] = __fmul_rn(biases[down], results[down]);
        if (round.adds_zero) set([&](int down) { return __fadd_rn(y[down], 0.f); });
      }
      if (round.first == kTimesA) set([&](int down) { return __fmul_rn(y[down], a[down]); });
      else if (round.first == kTimesB) set([&](int down) { return __fmul_rn(y[down], *b); });
    }

    const auto multiply_add = [&](auto factor) {
      const float zero = round.addend == kPlusZero ? 0.f : -0.f;
      const bool onto_bias = round.addend == kBias || round.addend == kScaledBias;
      set([&](int down) { return __fmaf_rn(y[down], factor(down), onto_bias ? biases[down] : zero); });
    };
    if (round.action == kTimesBoth) multiply_add([&](int down) { return __fmul_rn(a[down], *b); });
    else if (round.action == kTimesA) multiply_add([&](int down) { return a[down]; });
    else if (round.action == kTimesB) multiply_add([&](int) { return *b; });

    if (!round.has_tail) return;
    if (round.has_rare_tail) {
      if (round.action == kTimesOne) multiply_add([](int) { return 1.f; });
      if (round.action == kTimesResult) multiply_add([&](int down) { return results[down]; });
      if (round.action == kAddScaledBias)
        set([&](int down) { return __fmaf_rn(biases[down], results[down], y[down]); });
      if (round.zeroes) set([&](int down) { return zero_with_scales(y[down], a[down], *b); });
      if (round.rounding == kToBf16) set([&](int down) { return round_to_bf16(y[down]); });
      if (round.rounding == kToFp16) set([&](int down) { return round_to_fp16(y[down]); });
    }
    if (round.adds_bias) set([&](int down) { return __fadd_rn(y[down], biases[down]); });
    if (round.times_result) set([&](int down) { return __fmul_rn(y[down], results[down]); });
  }
};
