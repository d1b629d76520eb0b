// A tile's way in from c and out to memory. Both pass through shared memory, so that a warp reads or writes 32
// neighbours in a row, however the method spreads its outputs and however the rows are aligned.
#pragma once
#include "lines.cuh"

// Each thread owns kPairs pairs of neighbouring outputs in a row.
constexpr int kPairs = kTileM * kTileN / kThreads / 2;

// The padding keeps the rows of a tensor-core fragment clear of each other's banks.
using Outputs = float[kTileM][kTileN + 8];

struct TileEnds {
  static constexpr int kWarps = kThreads / 32, kWarpsAcross = common_factor(kWarps, kTileN / 32);
  static constexpr int kWarpsDown = kWarps / kWarpsAcross;
  // Longer strips hide more latency, that of the ending's jumps too, and take more code.
  static constexpr int kStrip = kPairs >= 32 && kProducers ? 16 : smaller(2 * kPairs, 4);
  static constexpr int kStripOut = kPairs >= 64 && kProducers ? 2 * kStrip : kStrip;
  static_assert(kTileN % 32 == 0, "a warp takes 32 columns");

  const Job& job;
  Outputs& outputs;
  const Position position;
  const Member member;

  INLINE TileEnds(const Job& job, Outputs& outputs, const Position& position)
      : job(job), outputs(outputs), position(position), member(job, position.member) {}

  INLINE bool has_c() const { return job.c.data && position.part == 0; }
  INLINE bool c_starts_chain() const { return !job.run || job.c_starts_chain; }
  INLINE int rows() const { return min(job.m - position.row, kTileM); }
  INLINE int columns() const { return min(job.n - position.column, kTileN); }

  // Show `visit` where in the tile each of this thread's strips starts.
  template <int kLength, class Visit> INLINE static void each_strip(int rows, int columns, Visit visit) {
    static_assert(kTileM % kLength == 0, "a strip must not leave the tile");
#pragma unroll 1
    for (int column = threadIdx.x % (32 * kWarpsAcross); column < columns; column += 32 * kWarpsAcross)
#pragma unroll 1
      for (int row = threadIdx.x / (32 * kWarpsAcross) * kLength; row < rows; row += kWarpsDown * kLength)
        visit(row, column);
  }

  INLINE Strip strip_at(int row, int column) const {
    return {position.row + row, position.column + column, column < columns() ? rows() - row : 0};
  }

  INLINE void load_c() {
    constexpr int kLength = smaller(2 * kStrip, 2 * kPairs);
    const Matrix c = member[job.c];
    each_strip<kLength>(kTileM, kTileN, [&](int row, int column) {
      float values[kLength];
      c.read(values, strip_at(row, column), kFormatAcc);
      EACH(down, kLength) outputs[row + down][column] = values[down];
    });
    Workers::sync();
  }

  INLINE float c_at(int row, int column) const {
    return __ldg((const float*)member[job.c].at(position.row + row, position.column + column));
  }

  // Let `visit` change each value in shared memory.
  template <class Visit> INLINE void revise(int rows, int columns, Visit visit) {
    each_strip<1>(rows, columns, [&](int row, int column) { visit(outputs[row][column], row, column); });
    Workers::sync();
  }

  // `scales` holds its lines' scales, if the job applies any at the end.
  INLINE void store(const float* scales) {
    const Ending& ending = job.ending;
    const Epilogue epilogue{ending.bias_format, member[ending.bias], member[ending.scale_result]};
    Matrix out = member[job.out];
    out.data += position.part * job.part_stride;
    // A thread has the same strips in every round, so none waits for another.
    int index = 0;
#pragma unroll 1
    do {
      const Round round = ending.count ? ending.rounds[index] : Round{};
      const bool is_last = ++index >= ending.count;
      each_strip<kStripOut>(rows(), columns(), [&](int row, int column) {
        const Strip strip = strip_at(row, column);
        float y[kStripOut];
        EACH(down, kStripOut) y[down] = outputs[row + down][column];
        if (ending.count) epilogue.apply(round, y, strip, scales + row, scales + kTileM + column);
        if (is_last) out.write(y, strip, job.out_format);
        else
          EACH(down, kStripOut) outputs[row + down][column] = y[down];
      });
    } while (index < ending.count);
  }
};
