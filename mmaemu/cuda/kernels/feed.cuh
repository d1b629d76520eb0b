// A Feed fills one panel after another, and adds a run's scales to its last span. `fill` tells the workers through
// `full`, if they are other threads.
#pragma once
#include "loader.cuh"

struct Origin {
  const Job& job;
  const LineStarts& starts;
  const Span& span;
};

// The usual Feed shows the method each ChunkPair, to convert as it likes.
template <class Method> class ThroughRegisters {
  const Job& job;
  const LineStarts& starts;
  Loader loader;
  ScaleLoader<Producers> scales;
  RunIndex run;

  INLINE void fetch(const Span& span, bool starts_chain) {
    loader.fetch(job, starts, span);
    if (starts_chain && job.scales_each_run && span.length) scales.fetch(job, starts, run.move_to(job, span.k));
  }

 public:
  INLINE ThroughRegisters(const Job& job, const LineStarts& starts, const Span& first) : job(job), starts(starts) {
    fetch(first, true);
  }

  INLINE void fill(typename Method::Panel& panel, float* run_scales, const Move& move, Signal* full) {
    Loader fetched = loader;
    if (move.ends_chain && job.scales_each_run) scales.stage(run_scales);
    if (Loader::kFetchesFirst) fetched.set_apart(job), fetch(move.next, move.ends_chain);
    fetched.each_chunk_pair(
        job, move.now, [&](const ChunkPair& chunks) { Method::stage(panel, chunks, Origin{job, starts, move.now}); });
    if constexpr (Method::kRunsOn) publish_to_wgmma();
    if constexpr (kProducers > 0) full->arrive();
    if (!Loader::kFetchesFirst) fetch(move.next, move.ends_chain);
  }

  INLINE static void prepare(const Position&) {}
};
