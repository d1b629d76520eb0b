// An anchor cannot carry every c. An extreme one is swapped for a stand-in before the first chain, and put back after.
//
// A huge c would overflow the anchor. No product can reach its grid, nor that of 2^64, which stands in for it: products
// are below 2^32, and a grid keeps at most 14 bits.
// A tiny c would lose bits to an empty block. It gets a mark in the last place of that block's grid, which any real
// block cuts off: a result that still has the mark met no product.
#pragma once
#include "powers.cuh"

static_assert(kAnchored, "the method's record must say that it is anchored");

INLINE float renormalize(float x) { return as_float(bits_of(x) & ~0u << (23 - kResultBits)); }

class StandsInForC : public MethodDefaults {
  static constexpr float kHuge = 0x1p64f;
  bool restores_totals = false;  // after the first run

  INLINE static bool is_tiny(float x) { return x != 0 && fabsf(x) < float_power(kEmptyExponent); }
  INLINE static int empty_grid_units(float x) { return fabsf(x) * float_power(kAlignedBits - kEmptyExponent); }

  INLINE static float stand_in(float c) {
    if (is_tiny(c)) return copysignf((empty_grid_units(c) | 1) * float_power(kEmptyExponent - kAlignedBits), c);
    return fabsf(c) > kHuge ? copysignf(kHuge, c) : c;
  }

  INLINE static void restore(const TileEnds& ends, float& result, int row, int column) {
    const bool may_stand_in = fabsf(result) >= kHuge || (is_tiny(result) && empty_grid_units(result) & 1);
    if (may_stand_in && row < ends.rows() && column < ends.columns())
      result = __fadd_rn(renormalize(ends.c_at(row, column)), is_finite(result) ? 0 : result);
  }

 public:
  INLINE void after_loading_c(TileEnds& ends) {
    if (ends.c_starts_chain()) ends.revise(kTileM, kTileN, [](float& c, int, int) { c = stand_in(c); });
    restores_totals = ends.job.c_starts_chain;
  }

  // The loop needs totals in shared memory. Where registers hold them, call.py lets no c start a run.
  template <class Method> INLINE void after_promotion(Gemm<Method>& gemm) {
    if (kHoldTotals || !restores_totals) return;
    const TileEnds ends = gemm.ends();
#pragma unroll 1
    for (int output = 0; output < 2 * kPairs; ++output) {
      const int pair = output / 2, which = output % 2;
      restore(ends, (&gemm.total(pair).x)[which], Method::row(pair), Method::column(pair) + which);
    }
    restores_totals = false;
  }

  INLINE static void before_storing(TileEnds& ends) {
    if (!ends.job.run && ends.has_c())
      ends.revise(ends.rows(), ends.columns(), [&](float& y, int row, int column) { restore(ends, y, row, column); });
  }
};
