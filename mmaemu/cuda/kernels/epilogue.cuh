// Executes the stages of arithmetic/epilogue.py. epilogue.py turns them into the codes used here.
#pragma once
#include "generated/Ending.h"
#include "matrix.cuh"

INLINE float round_to_fp16(float y) { return from_half(to_half(y)); }
INLINE float round_to_bf16(float y) { return as_float((u32)to_bf16(y) << 16); }
INLINE float zero_with_scales(float y, float a, float b) { return __fmul_rn(a, b) == 0 ? 0 : y; }

// The ending, on one member of the batch.
struct Epilogue {
  const Ending& ending;
  const Matrix bias, scale_result;

  // `a` has the scale of each of the strip's rows, and `b` that of its column. Each choice is made once a strip.
  template <int kLength> INLINE void apply(float (&y)[kLength], Strip strip, const float* a, const float* b) const {
#pragma unroll 1
    for (int index = 0; index < ending.count; ++index) {
      const Action action = ending.stages[index].action;
      const Addend addend = ending.stages[index].addend;
      float addends[kLength];
      if (addend == kBias || addend == kScaledBias) bias.read(addends, strip, ending.bias_format);
      else
        EACH(down, kLength) addends[down] = addend == kPlusZero ? 0.f : -0.f;
      const auto multiply_add = [&](auto factor) {
        EACH(down, kLength) y[down] = __fmaf_rn(y[down], factor(down), addends[down]);
      };
      if (action == kTimesResult || action == kAddScaledBias || addend == kScaledBias) {
        float results[kLength];
        scale_result.read(results, strip);
        if (addend == kScaledBias)
          EACH(down, kLength) addends[down] = __fmul_rn(addends[down], results[down]);
        if (action == kTimesResult) multiply_add([&](int down) { return results[down]; });
        if (action == kAddScaledBias)
          EACH(down, kLength) y[down] = __fmaf_rn(addends[down], results[down], y[down]);
      }
      if (action == kTimesBoth) multiply_add([&](int down) { return __fmul_rn(a[down], *b); });
      else if (action == kTimesA) multiply_add([&](int down) { return a[down]; });
      else if (action == kTimesB) multiply_add([&](int) { return *b; });
      else if (action == kTimesOne) multiply_add([](int) { return 1.f; });
      else if (action == kZeroWithScales)
        EACH(down, kLength) y[down] = zero_with_scales(y[down], a[down], *b);
      else if (action == kRoundToBf16)
        EACH(down, kLength) y[down] = round_to_bf16(y[down]);
      else if (action == kRoundToFp16)
        EACH(down, kLength) y[down] = round_to_fp16(y[down]);
    }
  }
  static_assert(kActionCount == 9 && kAddendCount == 4, "`apply` must execute every action and addend");
};
