// `native` through mma.sync: the device's own instruction, chained along K.
#include "generated/instructions.h"
#include "native.cuh"

struct MmaSync : Native {
  static constexpr int kTilesDown = kShareM / 16, kTilesAcross = kShareN / 8;

  INLINE static int warp_row() { return threadIdx.x / 32 / (kTileN / kShareN) * kShareM; }
  INLINE static int warp_column() { return threadIdx.x / 32 % (kTileN / kShareN) * kShareN; }
  INLINE static int row(int pair) {
    return warp_row() + pair / 2 / kTilesAcross * 16 + pair % 2 * 8 + threadIdx.x % 32 / 4;
  }
  INLINE static int column(int pair) { return warp_column() + pair / 2 % kTilesAcross * 8 + threadIdx.x % 4 * 2; }

  INLINE void multiply(Panel& panel, int length) {
    if (length == kDepth) {
      EACH(at, kInstructionsPerSpan) multiply_at(panel, at);
    } else {
#pragma unroll 1
      for (int at = 0; at * kPerInstruction < length; ++at) multiply_at(panel, at);
    }
  }

  INLINE void multiply_at(Panel& panel, int at) {
    const int lane = threadIdx.x % 32;
    uint4 a[kTilesDown];
    EACH(i, kTilesDown) a[i] = load_matrices(&panel.at(warp_row() + 16 * i + lane % 16, 2 * at + lane / 16));
    EACH(j, kTilesAcross / 2) {
      const int line = kTileM + warp_column() + 16 * j + lane / 16 * 8 + lane % 8;
      const uint4 b = load_matrices(&panel.at(line, 2 * at + lane / 8 % 2));
      EACH(i, kTilesDown) {
        Word* tiles = acc + (i * kTilesAcross + 2 * j) * 2 * kWordsPerPair;
        instruction(tiles, a[i], b.x, b.y);
        instruction(tiles + 2 * kWordsPerPair, a[i], b.z, b.w);
      }
    }
  }
};

MATMUL_KERNEL(MmaSync)
