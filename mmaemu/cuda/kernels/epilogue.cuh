// Scales, bias and the output's rounding, as in arithmetic/epilogue.py.
#pragma once
#include "job.cuh"

INLINE const u8* first_scale(const Member& member, bool of_b, int line) {
  return member[kScaleA + of_b].at(line >> (of_b ? member.job.scale_column_shift : member.job.scale_row_shift), 0);
}

INLINE float apply_scales(int order, float sum, float a, float b, float addend) {
  const float first = order == kBFirst ? b : a, second = order == kBFirst ? a : b;
  const bool together = order == kTogether;
  return __fmaf_rn(together ? sum : __fmul_rn(sum, first), together ? __fmul_rn(first, second) : second, addend);
}

struct Epilogue {
  const Job& job;
  const Matrix bias, scale_result;

  INLINE explicit Epilogue(const Member& member)
      : job(member.job), bias(member[kBias]), scale_result(member[kScaleResult]) {}

  INLINE static bool scales_at_end(const Job& job) { return job.data[kScaleA] && !job.per_run; }

  // `a` has the scale of each of the strip's rows, and `b` that of its column. Each choice is made once a strip.
  template <int kLength> INLINE void apply(float (&y)[kLength], Strip strip, const float* a, const float* b) const {
    const bool scaled = scales_at_end(job), fused = scaled && job.addend == kBiasAddend;
    float others[kLength];
    if (job.addend == kReduce)
      EACH(down, kLength) y[down] = __fadd_rn(y[down], 0.f);
    if (bias.data) bias.read(others, strip, job.bias);
    if (scaled) {
      const float zero = job.addend == kPlusZero ? 0.f : -0.f;
      const auto scale = [&](int order) {
        EACH(down, kLength)
          y[down] = apply_scales(order, y[down], a[down], *b, fused && bias.data ? others[down] : zero);
      };
      if (job.scale_order == kTogether) scale(kTogether);
      else if (job.scale_order == kAFirst) scale(kAFirst);
      else scale(kBFirst);
      if (job.addend == kReduce)
        EACH(down, kLength) y[down] = __fmul_rn(a[down], *b) == 0 ? 0 : y[down];
    }
    if (bias.data && !fused)
      EACH(down, kLength) y[down] = __fadd_rn(y[down], others[down]);
    if (scale_result.data) {
      scale_result.read(others, strip);
      EACH(down, kLength) y[down] = __fmul_rn(y[down], others[down]);
    }
  }
};
