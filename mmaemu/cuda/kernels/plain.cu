// `plain`: the reference, step for step, on CUDA cores. It serves every preset and format.
#include "steps.cuh"

// The operand of a step that aligns its products.
INLINE Term aligned_term(float value, Fields scale, Format format, int min_exponent) {
  if (kScaleBlock && scale.is_nan) return {not_a_number(), kUnusual};
  const int exponent = max(exponent_of(value), min_exponent);
  if (!is_finite(value)) return {value, kUnusual};
  if (value == 0 || !kScaleBlock) return {value, value == 0 ? kAbsent : exponent};
  if (abs(scale.exponent) < 100 && format.exponent_bits < 8)
    return {value * float_power(scale.exponent), exponent + scale.exponent};
  return {(float)(value * double_power(-exponent)), exponent + scale.exponent + kUnusual};
}

template <Step kWhich> INLINE Term term_of(u32 code, u32 scale_code, Format format, int min_exponent) {
  const float value = decode(code, format);
  const Fields scale = split(scale_code, kFormatScale);
  if constexpr (kWhich == kExact) {
    return {value, __double2hiint(value)};
  } else if constexpr (kWhich == kPairwise) {
    return {flush_input(value, format)};
  } else if constexpr (kWhich == kFmaChain) {
    return {value};
  } else if constexpr (kWhich == kGrouped) {
    const float significand = scale.significand * float_power(-kFormatScale.fraction_bits);
    return {scale.is_nan ? not_a_number() : value * significand, scale.exponent};
  } else {
    static_assert(kWhich == kAligned || kWhich == kLateAdd || kWhich == kStaged, "this step needs its terms here");
    return aligned_term(value, scale, format, min_exponent);
  }
}

template <Step kWhich> INLINE void block_step(float (&acc)[kOutputs], const Terms& terms, int k) {
  if constexpr (kWhich == kAligned) aligned_sum(acc, terms, Members<kBlock, 1, 1>{k});
  else if constexpr (kWhich == kLateAdd) late_add(acc, terms, k);
  else if constexpr (kWhich == kGrouped) grouped_sum(acc, terms, k);
  else if constexpr (kWhich == kExact) exact_sum(acc, terms, k);
  else if constexpr (kWhich == kPairwise) pairwise_sum(acc, terms, k);
  else if constexpr (kWhich == kStaged) staged_sum(acc, terms, k);
  else if constexpr (kWhich == kFmaChain) fma_chain(acc, terms, k);
  else static_assert(kWhich != kWhich, "this step needs its sum here");
}

struct Plain : MethodDefaults {
  using Panel = Terms;
  float acc[kOutputs];

  INLINE static int row(int pair) { return first_row() + 2 * pair / kColumns; }
  INLINE static int column(int pair) { return first_column() + 2 * pair % kColumns; }
  INLINE float2 get(int pair) const { return {acc[2 * pair], acc[2 * pair + 1]}; }
  INLINE void set(int pair, float2 value) { acc[2 * pair] = value.x, acc[2 * pair + 1] = value.y; }

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin& origin) {
    on_side(chunks, [&](bool of_b, Format format) { stage_side(panel, chunks, origin, of_b, format); });
  }

  INLINE static void stage_side(Panel& panel, ChunkPair chunks, const Origin& origin, bool of_b, Format format) {
    const i64 scale_stride = origin.job.block_scales[of_b].strides[kColumnAxis];
#pragma unroll 1
    for (int word = 0; word < 4; ++word) {
      EACH(within, 4 / kSize) {
        const int k = chunks.chunk * kPerChunk + word * (4 / kSize) + within;
        Term terms[2];
        EACH(line, 2) {
          const u32 code = chunks.codes[line].x >> 8 * kSize * within & ~0u >> (32 - 8 * kSize);
          u32 scale_code = 0;
          if (kScaleBlock && k < origin.span.length) {
            const int index = (origin.span.k + k) / larger(kScaleBlock, 1);
            scale_code = load_code(origin.starts.block_scales[2 * chunks.pair + line] + index * scale_stride, 1);
          }
          terms[line] = term_of<kStep>(code, scale_code, format, of_b ? kMinExponentB : kMinExponentA);
        }
        *(float2*)&panel.value[Terms::at(k, 2 * chunks.pair)] = {terms[0].value, terms[1].value};
        *(int2*)&panel.exponent[Terms::at(k, 2 * chunks.pair)] = {terms[0].exponent, terms[1].exponent};
      }
      EACH(line, 2) chunks.codes[line] = {chunks.codes[line].y, chunks.codes[line].z, chunks.codes[line].w, 0};
    }
  }

  INLINE void multiply(const Panel& panel, int length) {
#pragma unroll 1
    for (int k = 0; k < length; k += kBlock) block_step<kStep>(acc, panel, k);
  }
};

MATMUL_KERNEL(Plain)
