// The 16 x 8 x 16 MMA of another GPU, in software: an Aligned step into float32, in float64 and with no tensor core.
// The test defines kHostBlock, kHostAlignedBits and kHostFloor from that GPU's preset.

__device__ __noinline__ float4 model_mma(float4 c, uint4 a, u32 b0, u32 b1, bool is_bf16) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, min_exponent = is_bf16 ? -126 : -14;
  float rows[2][16], columns[2][16], d[] = {c.x, c.y, c.z, c.w};
#pragma unroll 1
  for (int k = 0; k < 16; ++k) {
    // Lane (g, t) holds values 2t, 2t + 1, 2t + 8 and 2t + 9 of K, for rows g and g + 8 and for column g.
    const auto from = [&](u32 word, int line) {
      const u32 code = __shfl_sync(~0u, word, 4 * line + k % 8 / 2) >> k % 2 * 16 & 0xffff;
      return is_bf16 ? as_float(code << 16) : from_half(code);
    };
    EACH(which, 2) {
      rows[which][k] = from(word_of(a, k / 8 * 2 + which), g);
      columns[which][k] = from(k < 8 ? b0 : b1, 2 * t + which);
    }
  }
#pragma unroll 1
  for (int output = 0; output < 4; ++output)
    for (int first = 0; first < 16; first += kHostBlock) {
      const float *x = rows[output / 2] + first, *y = columns[output % 2] + first;
      int top = d[output] == 0 ? kHostFloor : max(max(exponent_of(d[output]), -126), kHostFloor);
      for (int k = 0; k < kHostBlock; ++k)
        if (x[k] != 0 && y[k] != 0)
          top = max(top, max(exponent_of(x[k]), min_exponent) + max(exponent_of(y[k]), min_exponent));
      const double per_unit = double_power(kHostAlignedBits - top);
      double units = trunc(d[output] * per_unit);
      for (int k = 0; k < kHostBlock; ++k) units += trunc((double)x[k] * y[k] * per_unit);
      const double sum = units / per_unit;
      d[output] = __fadd_rn(__double2float_rz(fabs(sum) < 0x1p128 ? sum : sum * infinity()), 0.f);
    }
  return {d[0], d[1], d[2], d[3]};
}

INLINE void modelled(float* d, uint4 a, u32 b0, u32 b1, bool is_bf16) {
  const float4 sums = model_mma({d[0], d[1], d[2], d[3]}, a, b0, b1, is_bf16);
  d[0] = sums.x, d[1] = sums.y, d[2] = sums.z, d[3] = sums.w;
}

INLINE void mma_fp16(float* d, uint4 a, u32 b0, u32 b1) { modelled(d, a, b0, b1, false); }
INLINE void mma_bf16(float* d, uint4 a, u32 b0, u32 b1) { modelled(d, a, b0, b1, true); }
