// Which tile a thread block owns, and its walk along K, as in arithmetic/order.py.
#pragma once
#include "job.cuh"

struct Position {
  int row, column, part;
  BatchIndex member;

  // Tiles are taken in bands of rows, so that the blocks running at one time share operands in the L2 cache.
  INLINE explicit Position(const Job& job) {
    constexpr u32 kBand = larger(2048 / kTileM, 1);
    const u32 down = ceil_div(job.m, kTileM), across = ceil_div(job.n, kTileN);
    const u32 block = blockIdx.x, tile = block % (down * across), rest = block / (down * across);
    const u32 top = tile / across / kBand * kBand, within = tile - top * across, height = min(kBand, down - top);
    row = (top + within % height) * kTileM;
    column = within / height * kTileN;
    part = rest % job.parts;
    member = BatchIndex::of(job, rest / job.parts);
  }
};

// At most kDepth neighbouring values of K, all in one chain. A length of 0 is the end of the part.
struct Span {
  int k, length;

  INLINE Span(const Job& job, int part) : k(part * job.stretch), left_in_run(job.run ? job.run : job.k) {
    enter_stretch(job);
  }

  // Move on, and say whether that has ended a chain.
  INLINE bool advance(const Job& job) {
    k += length;
    if (k == stop) return pass_stop(job);
    length = min(kDepth, stop - k);
    return false;
  }

  // The spans up to the next stop follow one another, so they can be passed in one move.
  INLINE int left_before_stop() const { return stop - k; }

  INLINE bool pass_stop(const Job& job) {
    k = stop;
    if (k < stretch_end) {
      left_in_run = job.run;
      find_stop();
      return true;
    }
    const bool ends_run = !left_in_run;
    if (ends_run) left_in_run = job.run;
    k += (job.parts - 1) * job.stretch;
    enter_stretch(job);
    return ends_run || !length;
  }

 private:
  int left_in_run, stop, stretch_end;  // what the run will lack at the next stop, which ends a run or the stretch

  INLINE void enter_stretch(const Job& job) {
    stretch_end = max(min(k + job.stretch, job.k), k);
    find_stop();
  }

  INLINE void find_stop() {
    const int count = min(left_in_run, stretch_end - k);
    stop = k + count, left_in_run -= count, length = min(kDepth, count);
  }
};

// Which scales a chain takes: the index along K of the run that it starts. Division is slow, so it counts where it can.
struct RunIndex {
  int index = -1;

  INLINE int move_to(const Job& job, int k) { return index = k == (index + 1) * job.run ? index + 1 : k / job.run; }
};

// One move of a walk: the span that it left, and the one that it reached.
struct Move {
  const Span now;
  const bool ends_chain;
  const Span& next;

  INLINE Move(const Job& job, Span& walk) : now(walk), ends_chain(walk.advance(job)), next(walk) {}
};
