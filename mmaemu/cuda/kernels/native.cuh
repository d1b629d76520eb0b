// What the two `native` kernels share. Every tensor-core instruction takes 32 bytes of K.
// A preset whose block is half the instruction's (ada on Hopper) has kSpread = 2: every second chunk is zeros.
#pragma once
#include "gemm.cuh"

constexpr int kPerInstruction = 2 * kPerChunk / kSpread, kInstructionsPerSpan = kDepth / kPerInstruction;
constexpr int kChunksPerSlab = 8, kSlabs = kChunks * kSpread / kChunksPerSlab;
static_assert(kChunks * kSpread % kChunksPerSlab == 0, "a panel holds whole slabs");

// The accumulators of 8 columns are four floats or two words of halves: two outputs in each of rows g and g + 8.
struct Native : MethodDefaults {
  using Word = Either<is_fp32(kFormatAcc), float, u32>;
  static constexpr int kWordsPerPair = is_fp32(kFormatAcc) ? 2 : 1;
  Word acc[kPairs * kWordsPerPair];

  // Slabs with 128 bytes of each line, in the layout that wgmma calls the 128-byte swizzle. It also keeps ldmatrix
  // clear of bank conflicts.
  struct Panel {
    uint4 chunks[kSlabs * kLines * kChunksPerSlab];

    // Where a chunk would lie without the swizzle, as wgmma wants to be told.
    INLINE static u32 unswizzled(u32 line, u32 chunk) {
      return (chunk / kChunksPerSlab % kSlabs * kLines + line) * kChunksPerSlab + chunk % kChunksPerSlab;
    }
    INLINE uint4& at(int line, u32 chunk) {
      return chunks[unswizzled(line, chunk / kChunksPerSlab * kChunksPerSlab) + (chunk ^ line) % kChunksPerSlab];
    }
  };

  // The chunks of zeros are written once, and nothing overwrites them.
  static constexpr bool kSetsUp = kSpread == 2;
  INLINE static void set_up(Panel& panel) {
#pragma unroll 4
    for (u32 gap = Producers::index(); gap < kLines * kChunks; gap += Producers::kCount)
      panel.at(gap / kChunks, gap % kChunks * 2 + 1) = {};
  }

  INLINE float2 get(int pair) const {
    if (is_fp32(kFormatAcc)) return {(float)acc[kWordsPerPair * pair], (float)acc[kWordsPerPair * (pair + 1) - 1]};
    return {from_half((u32)acc[pair]), from_half((u32)acc[pair] >> 16)};
  }

  INLINE void set(int pair, float2 value) {
    if (is_fp32(kFormatAcc)) acc[kWordsPerPair * pair] = value.x, acc[kWordsPerPair * (pair + 1) - 1] = value.y;
    else acc[pair] = to_half(value.x) | (u32)to_half(value.y) << 16;
  }

  // FP6 codes lie in the low bits of their bytes, and FP4 codes two bits higher.
  INLINE static uint4 in_containers(uint4 codes, Format format) {
    const int width = 1 + format.exponent_bits + format.fraction_bits;
    if (width >= 8) return codes;
    const auto place = [&](u32 word) { return (word & ((1u << width) - 1) * 0x01010101) << (6 - width); };
    return {place(codes.x), place(codes.y), place(codes.z), place(codes.w)};
  }

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin&) {
    on_side(chunks, [&](bool, Format format) {
      EACH(turn, 2) {
        // Lanes that read across hold one chunk of many pairs. If all took the same line first, they would share banks.
        const int line = turn ^ (kReadsAcross && chunks.pair & 4);
        panel.at(2 * chunks.pair + line, kSpread * chunks.chunk) =
            in_containers(line ? chunks.codes[1] : chunks.codes[0], format);
      }
    });
  }
};
