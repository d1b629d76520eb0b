// A Feed for producers that set their kernel's pace. Each keeps its lines' addresses in registers, so that a whole
// span costs it one load a chunk, and it always fetches the next span before it stages this one.
#pragma once
#include "feed.cuh"

// It asks the L2 cache for b's codes kAhead values of K before it loads them, unless that is 0.
template <class Method, int kAhead = 0> class SteadyFeed {
  static constexpr int kChunkPairs = kLines / 2 * kChunks, kShare = ceil_div(kChunkPairs, Producers::kCount);
  const Job& job;
  const LineStarts& starts;
  const u8* addresses[kShare][2];
  uint4 codes[kShare][2];
  ScaleLoader<Producers> scales;
  RunIndex run;

  template <class Visit> INLINE void each_share(Visit visit) const {
    each_own<Producers, kChunkPairs>([&](int share, u32 item) {
      const ChunkPair chunks{int(item / kChunks), int(item % kChunks), item >= kTileM / 2 * kChunks};
      if (!kFewRows || chunks.of_b || 2 * chunks.pair < job.m) visit(share, chunks);
    });
  }

  INLINE void fetch(const Span& span) {
    if (__builtin_expect(job.whole_chunks && span.length == kDepth, true)) {
      each_share([&](int share, const ChunkPair& chunks) {
        EACH(line, 2) codes[share][line] = load_chunk(addresses[share][line] + (u32)span.k);
        if (kAhead && chunks.of_b && span.k + kAhead + kDepth <= job.k)
          EACH(line, 2) prefetch(addresses[share][line] + (u32)span.k + kAhead);
      });
    } else if (span.length) {
      each_share([&](int share, const ChunkPair& chunks) {
        const i64 stride = job.codes[chunks.of_b].strides[kColumnAxis];
        const int first = chunks.chunk * kPerChunk, count = span.length - first;
        EACH(line, 2) {
          const u8* address = starts.codes[2 * chunks.pair + line] + (span.k + first) * stride;
          const bool whole = job.whole_chunks && count >= kPerChunk;
          codes[share][line] = whole ? load_chunk(address) : gather_chunk<kSize>(address, stride, count);
        }
      });
    }
  }

  INLINE void fetch_scales(const Span& span) {
    if (span.length) scales.fetch(job, starts, run.move_to(job, span.k));
  }

 public:
  INLINE SteadyFeed(const Job& job, const LineStarts& starts, const Span& first) : job(job), starts(starts) {
    static_assert(kSize == 1, "addresses count values of K");
    each_share([&](int share, const ChunkPair& chunks) {
      EACH(line, 2) addresses[share][line] = starts.codes[2 * chunks.pair + line] + chunks.chunk * kPerChunk;
    });
    fetch(first);
    if (job.scales_each_run) fetch_scales(first);
  }

  INLINE void fill(typename Method::Panel& panel, float* run_scales, const Move& move, Signal* full) {
    // As in Loader::set_apart.
    const u32 one = min(job.parts, 1);
    uint4 fetched[kShare][2];
    EACH(share, kShare)
      EACH(line, 2) {
        const uint4 words = codes[share][line];
        fetched[share][line] = {times(words.x, one), times(words.y, one), times(words.z, one), times(words.w, one)};
      }
    if (move.ends_chain && job.scales_each_run) scales.stage(run_scales), fetch_scales(move.next);
    fetch(move.next);
    each_share([&](int share, ChunkPair chunks) {
      EACH(line, 2) chunks.codes[line] = fetched[share][line];
      Method::stage(panel, chunks, Origin{job, starts, move.now});
    });
    if constexpr (Method::kRunsOn) publish_to_wgmma();
    full->arrive();
  }

  INLINE static void prepare(const Position&) {}
};
