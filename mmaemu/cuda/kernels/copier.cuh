// A Feed for panels that hold the codes as they are stored. Its copies go straight to shared memory and run on by
// themselves, so that every free panel can be on its way at once.
#pragma once
#include "native.cuh"

// The method reads an instruction's worth of K at a time, and no further than it must.
class Copier {
  using Panel = Native::Panel;
  static constexpr int kLinesAtOnce = Producers::kCount / kChunks;
  static_assert(kTileM % kLinesAtOnce == 0 && kTileN % kLinesAtOnce == 0 && kLinesAtOnce % 8 == 0,
                "a round of copies takes one operand, and keeps a thread's position in the swizzle");

  // This thread's chunk in its first line of one operand, and how many lines exist from there on.
  struct Side {
    const u8* first;
    i64 step;
    int lines;
  };

  const Job& job;
  const LineStarts& starts;
  const int first_line = Producers::index() / kChunks, chunk = Producers::index() % kChunks;
  Side sides[2];
  RunIndex run;

  // Lines past the edge keep whatever the panel held; nothing stores their results.
  template <int kCount> INLINE static void copy_side(uint4* to, const Side& side, u32 k) {
    const u8* from = side.first + k * kSize;
    const auto copy = [&] {
      copy_chunk<(kSpread > 1)>(to, from), to += kLinesAtOnce * kChunksPerSlab, from += side.step;
    };
    if (side.lines > kCount - kLinesAtOnce) {
      EACH(round, kCount / kLinesAtOnce) copy();
    } else {
#pragma unroll 1
      for (int line = 0; line < side.lines; line += kLinesAtOnce) copy();
    }
  }

  // A span that needs padding, or operands that cannot be read in chunks.
  INLINE void copy_with_care(Panel& panel, const Span& span) const {
    const int count = max(min(span.length - chunk * kPerChunk, kPerChunk), 0);
    const int k = span.k + (count ? chunk * kPerChunk : 0);  // even a copy of no bytes needs an address that exists
#pragma unroll 1
    for (int line = first_line; line < kLines; line += kLinesAtOnce) {
      const i64 stride = job.codes[line >= kTileM].strides[kColumnAxis];
      const u8* from = starts.codes[line] + k * stride;
      if (job.whole_chunks) copy_part_of_chunk(&panel.at(line, kSpread * chunk), from, count * kSize);
      else panel.at(line, kSpread * chunk) = gather_chunk<kSize>(from, stride, count);
    }
    publish_to_wgmma();
  }

  INLINE void copy_scales(float* staged) const {
    const int lines = one_scale_for_all_columns(job) ? kTileM + 1 : kLines;
    each_own<Producers, kLines>([&](int, int line) {
      if (line < lines) copy_word(staged + line, starts.scale(job, line, run.index));
    });
  }

 public:
  INLINE Copier(const Job& job, const LineStarts& starts, const Span& first) : job(job), starts(starts) {
    if (job.scales_each_run) run.move_to(job, first.k);
  }

  INLINE void prepare(const Position& position) {
    EACH(of_b, 2) {
      const int lines = of_b ? job.n - position.column : job.m - position.row;
      const u8* first = starts.codes[of_b * kTileM + first_line] + chunk * 16;
      sides[of_b] = {first, kLinesAtOnce * job.codes[of_b].strides[kRowAxis], lines - first_line};
    }
  }

  INLINE void fill(Panel& panel, float* run_scales, const Move& move, Signal* full) {
    if (!job.whole_chunks || move.now.length % kPerInstruction) {
      copy_with_care(panel, move.now);
    } else if (chunk * kPerChunk < move.now.length) {
      copy_side<kTileM>(&panel.at(first_line, kSpread * chunk), sides[0], move.now.k);
      copy_side<kTileN>(&panel.at(kTileM + first_line, kSpread * chunk), sides[1], move.now.k);
    }
    if (move.ends_chain && job.scales_each_run) {
      copy_scales(run_scales);
      run.move_to(job, move.next.k);
    }
    full->hold_for_copies();
    full->arrive();
  }
};
