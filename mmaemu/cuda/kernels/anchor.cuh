// What `fma` and `tensor` share. Both add a block onto an anchor: a float32 so large that its last place is the block's
// grid, 2^(E - kAlignedBits), and that has the sign of c. Adding c to it toward zero is c's `align`. It is also the
// previous block's `renormalize`, which keeps as many bits, so that only the last result is cut on its own.
#pragma once
#include "stand_in.cuh"

static_assert(kStep == kAligned && !kToNearest && kResultBits == kAlignedBits && (kBlock == 16 || kBlock == 32),
              "anchor.py must not offer these methods for this step");
// The anchor is 1.5 * 2^23 units of the grid, so 2^22 from either end of its binade. A block adds c and kBlock
// products, each below 2^(kAlignedBits + 2) units, since a product of two significands is below 4.
static_assert((kBlock + 1) << (kAlignedBits + 2) <= 1 << 22, "a block sum could leave the anchor's binade");

constexpr int kTilesDown = ceil_div(kShareM, 16), kTilesAcross = ceil_div(kShareN, 16), kChunksPerBlock = kBlock / 16;

// For each pair of lines, a 16-byte entry per `kPerEntry` values of K. The padding keeps loads and stores clear of
// each other's banks.
template <int kPerEntry, int kPadding> struct Entries {
  static constexpr int kPerLine = 16 / kPerEntry, kStride = kLines / 2 + kPadding;
  uint4 entries[kChunks][kPerLine * kStride + larger(8 / kChunks, 1)];

  INLINE uint4& at(int chunk, int entry, int pair) { return entries[chunk][entry * kStride + pair]; }
};

// Four values of K from two lines, in the register order of an MMA's first or second operand.
INLINE uint4 fragment(bool of_b, const u32* line0, const u32* line1) {
  return of_b ? uint4{line0[0], line0[1], line1[0], line1[1]} : uint4{line0[0], line1[0], line0[1], line1[1]};
}

INLINE u32 widen(u32 codes, int half, Format format) {
  return format.exponent_bits == 4 ? halves_from_e4m3(codes, half) : halves_from_e5m2(codes, half);
}

// `tensor` feeds each product in 2^kCopyBits times: tensor.cu says why.
constexpr int kCopyBits = __CUDA_ARCH__ >= 900 ? 2 : 1;

// The accumulator's scale, as a power of two, for a method that feeds each product in 2^kBits times. With E4M3
// alone it is 2^kWidenedOffset, which makes `top_of` one instruction. With E5M2 any offset costs the same, so it
// is the count of copies, and a's values need no scaling.
template <int kBits> struct Copies {
  static constexpr int kScaleBits = kHasE5M2 ? kBits : kWidenedOffset;

  // a's values make up the difference, exactly. The factor is 2^kShift in both halves: fp16's bias is 15, at bit 10.
  INLINE static u32 scaled(u32 halves, bool of_b) {
    constexpr int kShift = kScaleBits - kBits;
    return of_b || !kShift ? halves : halves_times(halves, (15 + kShift) * 0x04000400);
  }
};

// 1.5 times the power of two at or below |x|, with x's sign, over kAnchorFactor. With E5M2 it must be finite even for
// Inf, so that Inf survives a block; hence the step down from the power.
// 0xff800000 is float32's sign and exponent, and 0x00400000 its first fraction bit. Setting that bit makes 1.5 times
// the power, and subtracting it borrows from the exponent, which makes 0.75 times.
constexpr float kAnchorFactor = kHasE5M2 ? 2 : 1;

INLINE float binade_of(float x) { return as_float(bits_of(x) & 0xff800000); }

INLINE float anchor_of(float x) {
  return as_float(kHasE5M2 ? bits_of(binade_of(x)) - 0x00400000 : keep_and_set<0xff800000, 0x00400000>(bits_of(x)));
}

// An output's anchor, over kLift. A float32's last place is 23 bits below its exponent, so for that to be the grid,
// the exponent must be E + 23 - kAlignedBits.
constexpr float kLift = kAnchorFactor * (1 << (23 - kAlignedBits));
INLINE float anchor_for(float c, float top) { return anchor_of(at_least(c, top)); }

// The second sum of powers counts where the block's chunks are summed apart.
INLINE float top_of(float powers, float more_powers, int offset) {
  return top_of(kHasE5M2 && kChunksPerBlock > 1 ? fmaxf(powers, more_powers) : powers, offset);
}

// An empty block changes nothing, so blocks are taken kUnroll at a time.
template <class Visit> INLINE void each_block(int length, Visit visit) {
#pragma unroll 1
  for (int k = 0; k < (kUnroll * kBlock == kDepth ? kDepth : length); k += kUnroll * kBlock)
    EACH(block, kUnroll) visit(k / 16 + block * kChunksPerBlock);
}

INLINE int lane_g() { return threadIdx.x % 32 / 4; }
INLINE int lane_t() { return threadIdx.x % 4; }

// A warp owns 16 x 16 tiles. In each, lane (g, t) holds rows 2g and 2g + 1 of columns 4t to 4t + 3: output 4h + 2r + n
// is row 2g + r, column 4t + 2n + h. The accumulator holds 2^kScaleBits times the sum.
template <int kScaleBits> struct Anchored : StandsInForC {
  using Powers = Entries<4, 2>;
  float acc[kTilesDown][kTilesAcross][8];

  INLINE float* outputs() { return acc[0][0]; }
  INLINE static int pairs_of_a(int tile) { return threadIdx.x / 32 % (kTileM / kShareM) * (kShareM / 2) + 8 * tile; }
  INLINE static int pairs_of_b(int tile) {
    return kTileM / 2 + threadIdx.x / 32 / (kTileM / kShareM) * (kShareN / 2) + 8 * tile;
  }

  INLINE static int row(int pair) { return 2 * (pairs_of_a(pair / 4 / kTilesAcross) + lane_g()) + pair / 2 % 2; }
  INLINE static int column(int pair) {
    return 2 * pairs_of_b(pair / 4 % kTilesAcross) - kTileM + 4 * lane_t() + pair % 2 * 2;
  }

  INLINE float2 get(int pair) const {
    const float* tile = acc[pair / 4 / kTilesAcross][pair / 4 % kTilesAcross];
    return {renormalize(tile[pair % 4] * float_power(-kScaleBits)),
            renormalize(tile[4 + pair % 4] * float_power(-kScaleBits))};
  }

  INLINE void set(int pair, float2 value) {
    float* tile = acc[pair / 4 / kTilesAcross][pair / 4 % kTilesAcross];
    tile[pair % 4] = value.x * float_power(kScaleBits);
    tile[4 + pair % 4] = value.y * float_power(kScaleBits);
  }

  // Stage the chunks' powers, and show `visit` each four values of K as halves[line][2].
  template <class Visit> INLINE static void stage_powers(Powers& staged, const ChunkPair& chunks, Visit visit) {
    on_side(chunks, [&](bool of_b, Format format) {
      EACH(word, 4) {
        u32 halves[2][2], powers[2][2];
        EACH(line, 2)
          EACH(half, 2) {
            halves[line][half] = widen(word_of(chunks.codes[line], word), half, format);
            powers[line][half] = powers_of(halves[line][half], format);
          }
        staged.at(chunks.chunk, word, chunks.pair) = fragment(of_b, powers[0], powers[1]);
        visit(of_b, word, halves);
      }
    });
  }

  INLINE static float block_top(float powers, float more_powers) { return top_of(powers, more_powers, kScaleBits); }

  // Show `visit` each output of the block that starts at `chunk`, with its anchor over kLift.
  template <class Visit> INLINE void each_anchor(Powers& powers, int chunk, Visit visit) {
    uint4 a[kTilesDown][kChunksPerBlock];
    EACH(i, kTilesDown)
      EACH(at, kChunksPerBlock) a[i][at] = powers.at(chunk + at, lane_t(), pairs_of_a(i) + lane_g());
    EACH(j, kTilesAcross)
      EACH(i, kTilesDown) {
        float sums[2][8] = {};
        EACH(at, kChunksPerBlock) add_powers(sums[kHasE5M2 ? at : 0], powers, chunk + at, a[i][at], i, j);
        EACH(output, 8) visit(i, j, output, anchor_for(acc[i][j][output], block_top(sums[0][output], sums[1][output])));
      }
  }

  INLINE void drop_anchors(const float* anchors) {
    EACH(output, 2 * kPairs) outputs()[output] = __fmaf_rn(anchors[output], -kLift, outputs()[output]);
  }

  // The same for a method with no registers to keep them in: a sum never leaves its anchor's binade.
  INLINE void read_back_anchors() {
    EACH(output, 2 * kPairs)
      outputs()[output] = __fmaf_rn(anchor_of(outputs()[output]), -kAnchorFactor, outputs()[output]);
  }

  INLINE static void add_powers(float* sums, Powers& powers, int chunk, uint4 a, int i, int j) {
#if __CUDA_ARCH__ >= 800
    const uint4 b = powers.at(chunk, lane_t(), pairs_of_b(j) + lane_g());
    mma_bf16(sums, a, b.x, b.y);
    mma_bf16(sums + 4, a, b.z, b.w);
#else  // Turing has no bf16 MMA
#pragma unroll 1
    for (int entry = 0; entry < 4; ++entry) {
      const uint4 rows = powers.at(chunk, entry, pairs_of_a(i) + lane_g());
      EACH(output, 8)
        EACH(half, 2) {
          const uint4 columns = powers.at(chunk, entry, pairs_of_b(j) + 2 * lane_t() + output % 2);
          const u32 x = word_of(rows, 2 * half + output / 2 % 2), y = word_of(columns, output / 4 * 2 + half);
          sums[output] = __fmaf_rn(as_float(x << 16), as_float(y << 16), sums[output]);
          sums[output] = __fmaf_rn(as_float(x & 0xffff0000), as_float(y & 0xffff0000), sums[output]);
        }
    }
#endif
  }
};
