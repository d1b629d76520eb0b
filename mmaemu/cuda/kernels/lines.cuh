// Where a tile's lines and their scales lie. A line is a row of a or a column of b, and is read in 16-byte chunks of K.
#pragma once
#include "roles.cuh"
#include "walk.cuh"

constexpr int kSize = kFormatA.size, kPerChunk = 16 / kSize, kChunks = ceil_div(kDepth, kPerChunk);
constexpr int kLines = kTileM + kTileN;
static_assert(kFormatB.size == kSize && kTileM % 2 == 0 && kTileN % 2 == 0,
              "both operands are cut into the same chunks");

// The index in the whole operand of a tile's line. Lines past the edge repeat the last; nothing stores their results.
INLINE int whole_line(const Job& job, const Position& position, int line) {
  return line < kTileM ? min(position.row + line, job.m - 1) : min(position.column + line - kTileM, job.n - 1);
}

// Where each line's data starts. It lies in shared memory, which leaves the registers to the arithmetic.
struct __align__(16) LineStarts {
  const u8 *codes[kLines], *scales[kLines], *block_scales[kScaleBlock ? kLines : 2];

  INLINE void fill(const Member& member, const Position& position) {
    const Job& job = member.job;
    each_own<Workers, kLines>([&](int, int line) {
      const int index = whole_line(job, position, line), of_b = line >= kTileM;
      codes[line] = member[job.codes[of_b]].at(index, 0);
      scales[line] = member[job.scales[of_b]].at(index >> job.scale_shifts[of_b], 0);
      if (kScaleBlock) block_scales[line] = member[job.block_scales[of_b]].at(index, 0);
    });
  }

  INLINE const float* scale(const Job& job, int line, int run) const {
    return (const float*)(scales[line] + run * job.scales[line >= kTileM].strides[kColumnAxis]);
  }
};

// The usual case of scales for each run, in which only the first column's is read.
INLINE bool one_scale_for_all_columns(const Job& job) {
  return job.promotion == kTogether && (1 << job.scale_shifts[1]) % kTileN == 0;
}

// The float32 scales of a tile's lines, on their way through registers to shared memory.
template <class Role> class ScaleLoader {
  float scales[ceil_div(kLines, Role::kCount)];

 public:
  INLINE void fetch(const Job& job, const LineStarts& starts, int run) {
    each_own<Role, kLines>([&](int share, int line) { scales[share] = __ldg(starts.scale(job, line, run)); });
  }

  INLINE void stage(float* staged) const {
    each_own<Role, kLines>([&](int share, int line) { staged[line] = scales[share]; });
  }
};
