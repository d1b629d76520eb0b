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
    uint4 chunks[kSlabs][kLines][kChunksPerSlab];
    INLINE static u32 slab_of(u32 chunk) { return chunk / kChunksPerSlab % kSlabs; }
    INLINE uint4& at(int line, u32 chunk) { return chunks[slab_of(chunk)][line][(chunk ^ line) % kChunksPerSlab]; }
  };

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

  INLINE static void stage(Panel& panel, const Unit& unit, const Origin&) {
    on_side(unit, [&](bool, Format format) {
      EACH(turn, 2) {
        // Lanes that read across hold one chunk of many pairs. If all took the same line first, they would share banks.
        const int line = turn ^ (kReadsAcross && unit.pair & 4);
        panel.at(2 * unit.pair + line, kSpread * unit.chunk) =
            in_containers(line ? unit.codes[1] : unit.codes[0], format);
        if (kSpread == 2 && !kStagers) panel.at(2 * unit.pair + line, 2 * unit.chunk + 1) = {};
      }
    });
  }
};
