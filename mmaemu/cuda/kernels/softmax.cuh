// What attention's kernels share: a row's running softmax, kept by four neighbouring threads. The formulas in
// `namespace formula` are those of arithmetic/softmax.py.
#pragma once
#include "elements.cuh"
#include "generated/KeyWalk.h"
#include "generated/config.h"

constexpr int kLanes = 4, kOwnKeys = kTile / kLanes;
enum Mask { kNoMask, kBoolean, kAdditive };

INLINE int lane_in_row() { return threadIdx.x % kLanes; }

// Like `AttentionPlan.visited`, with queries counted from the launch's first.
INLINE int visited(const KeyWalk& walk, int query) {
  return min((walk.seen + query + (u32)walk.reach - 1) & -walk.reach, (u32)walk.keys);
}

// How many of its part's tiles a query takes before the one at `key`.
INLINE int tiles_before(const KeyWalk& walk, int query, int key) {
  const int first = key - key % walk.share, stop = min(first + walk.share, visited(walk, query));
  return (walk.backward ? stop - 1 - key : key - first) / kTile;
}

// Two floats as codes, the first in the low half. Every NaN becomes 0x7fff.
INLINE u32 narrowed(float low, float high) {
  u32 codes;
#if __CUDA_ARCH__ >= 800
  if (is_fp16(kFormat)) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(codes) : "f"(high), "f"(low));
#else
  codes = is_fp16(kFormat) ? to_half(low) | (u32)to_half(high) << 16 : to_bf16(low) | (u32)to_bf16(high) << 16;
#endif
  return codes;
}

// The formulas model Hopper's own instructions, which `native` may therefore use in their place.
#if __CUDA_ARCH__ == 900
constexpr bool kOwnInstructions = kNative;
#else
constexpr bool kOwnInstructions = false;
#endif

INLINE float power(float x) {
  if (!kOwnInstructions) return formula::power(x);
  if (kFastMath) asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  else asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float shrunk(float out, float shrink) {
  if (!(kOwnInstructions && kFastMath)) return formula::shrunk(out, shrink);
  asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(out) : "f"(shrink));
  return out;
}

INLINE float across_lanes(float own) {
  const auto of_lane = [&](int lane) { return __shfl_sync(~0u, own, lane, kLanes); };
  return formula::across_lanes(of_lane(0), of_lane(1), of_lane(2), of_lane(3));
}

// One row of the mask, from a tile's first key.
struct Biases {
  const u8* first;
  i64 stride;

  INLINE float at(const KeyWalk& walk, int key) const {
    if (kMask == kBoolean) return __ldg(first + key * stride) ? 0 : walk.excluded;
    return kMask == kAdditive ? decode(load_code(first + key * stride, 2), kFormat) : 0;
  }
};

// One lane's view of a row. All of a warp's threads must call its methods together.
struct __align__(16) Row {
  float top = -infinity(), shrink = 0, sum = 0;

  INLINE static int key_of(int own) { return own / 2 * 2 * kLanes + 2 * lane_in_row() + own % 2; }

  // Turn `x(own)` from a product into its weight. The row sees the tile's first `seen` keys.
  template <class Scores> INLINE void weigh(const KeyWalk& walk, Scores x, Biases biases, int seen, int tiles_before) {
    if (seen >= kTile) {
      EACH(own, kOwnKeys) x(own) = formula::score(x(own), biases.at(walk, key_of(own)), walk.factor);
    } else {
      EACH(own, kOwnKeys) {
        const bool is_seen = key_of(own) < seen;
        x(own) = is_seen ? formula::score(x(own), biases.at(walk, key_of(own)), walk.factor) : -infinity();
      }
    }
    const float old_top = top;
    EACH(own, kOwnKeys) top = fmaxf(top, x(own));
    EACH(level, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << level));
    shrink = power(formula::drop(old_top, top, walk.factor, tiles_before < walk.guarded));
    EACH(own, kOwnKeys) x(own) = power(formula::exponent(x(own), top, walk.factor));
    EACH(stretch, kTile / kStretch) {
      constexpr int kCount = kStretch / kLanes;
      const float factor = stretch ? 1 : shrink;
      float added = formula::open_sum(sum, factor, x(stretch * kCount));
      EACH(own, kCount - 1) added = __fadd_rn(added, x(stretch * kCount + own + 1));
      sum = formula::close_sum(sum, factor, kSumsByWarps ? across_lanes(added) : added);
    }
  }

  INLINE float total() const { return kSumsByWarps ? sum : across_lanes(sum); }
};
