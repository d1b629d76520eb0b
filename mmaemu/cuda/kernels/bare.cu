// One tensor-core instruction, chained along K, and nothing else. A row of a and a column of b are whole words.
// Each warp has 16 rows; its lane 4g + t holds words t, t + 4, ... of rows g and g + 8 of a, and of column g of b.
#include "tiled.cuh"
#include "generated/BareArguments.h"

enum Route { kRegisters, kWarpgroup, kFragments };  // mma, wgmma and wmma
#include "generated/config.h"

constexpr int kSide = 64, kWarpBytes = 2048;
using Code = Either<kSums == 2, u16, Word>;  // of the accumulator

// wgmma reads b from shared memory, as matrices of 8 columns by 16 bytes that follow one another along K.
INLINE void through_warpgroup(Word* d, const Word* a, const Word* b, u32 metadata, Word* shared) {
  const auto meet = [] { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); };
  meet();
  if (threadIdx.x % 128 < 32) EACH(index, kWordsB) shared[32 * index + threadIdx.x % 32] = b[index];
  asm volatile(FENCE ::: "memory");
  meet();
  instruction(d, a, b, metadata, join(shared_address(shared) >> 4 & 0x3fff | 8 << 16, 8));
}

// wmma's fragments have no documented layout, so they pass through memory: a, b with each column twice, and the sums.
INLINE void through_fragments(Word* d, const Word* a, const Word* b, Word* shared) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto sum = [&](int index) -> Word& {
    return shared[256 + (g + index / (kSums / 2) * 8) * 4 * kSums + t * (kSums / 2) + index % (kSums / 2)];
  };
  EACH(index, 4) {
    const int at = (g + index % 2 * 8) * 8 + t + index / 2 * 4;
    shared[at] = a[index % kWordsA], shared[128 + at] = b[index / 2 % kWordsB];
  }
  EACH(index, kSums) sum(index) = d[index];
  __syncwarp();
  instruction(d, a, b, 0, shared_address(shared));
  __syncwarp();
  EACH(index, kSums) d[index] = sum(index);
}

// Each 16 bits of a row's metadata place the kept values of four groups.
INLINE u32 metadata_of(const u16* upper, const u16* lower, int step, int t) {
  if (kEightBit) return ((const u32*)(t % 2 ? lower : upper))[2 * step + t / 2];
  const int index = kWordsA == 2 ? step : 2 * step + t % 2;
  return upper[index] | lower[index] << 16;
}

OPERATION_KERNEL(bare, BareArguments) {
  extern __shared__ __align__(128) u8 shared[];
  const Element<0, 128> element(arguments.extent);
  if (!element.exists) return;
  const Corner tile(arguments, element);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, top = threadIdx.x % 128 / 32 * 16 + g;
  const int rows[2] = {min(top, tile.rows - 1), min(top + 8, tile.rows - 1)};
  const Grid places = {element.in(arguments.metadata), arguments.metadata_row, 0};
  for (int left = 0; left < min(tile.columns, kSide); left += 8) {
    Code codes[4];
    EACH(index, 4) codes[index] = tile.c.at<Code>(rows[index / 2], min(left + 2 * t + index % 2, tile.columns - 1));
    Word d[kSums];
    EACH(index, kSums) d[index] = kSums == 2 ? codes[2 * index % 4] | codes[(2 * index + 1) % 4] << 16 : codes[index];
    const Word* column = &tile.b.at<Word>(0, min(left + g, tile.columns - 1));
    for (int step = 0; step < arguments.steps; ++step) {
      Word a[kWordsA], b[kWordsB];
      EACH(i, kWordsA) a[i] = (&tile.a.at<Word>(rows[i % 2], 0))[step * 2 * kWordsA + t + i / 2 * 4] << kShiftA;
      EACH(i, kWordsB) b[i] = column[step * 4 * kWordsB + t + i * 4] << kShiftB;
      const u32 metadata = kSparse ? metadata_of(&places.at<u16>(rows[0], 0), &places.at<u16>(rows[1], 0), step, t) : 0;
      if (kRoute == kRegisters) instruction(d, a, b, metadata, 0);
      if (kRoute == kWarpgroup) through_warpgroup(d, a, b, metadata, (Word*)(shared + threadIdx.x / 128 * kWarpBytes));
      if (kRoute == kFragments) through_fragments(d, a, b, (Word*)(shared + threadIdx.x / 32 * kWarpBytes));
    }
    EACH(index, 4) {
      const int row = top + index / 2 * 8, at = left + 2 * t + index % 2;
      if (row < tile.rows && at < tile.columns)
        tile.out.at<Code>(row, at) = kSums == 2 ? d[index / 2] >> index % 2 * 16 : d[index % kSums];
    }
  }
}
