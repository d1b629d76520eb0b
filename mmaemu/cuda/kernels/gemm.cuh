// The frame that every matmul kernel shares: the walk along K, c and promotion. A Method supplies the arithmetic.
#pragma once
#include "feed.cuh"
#include "store.cuh"

// What a Method must define, and the defaults of what it may:
//   Panel                        a span of both operands in shared memory, in the form that suits it
//   stage(panel, chunks, origin) put a ChunkPair's codes there, for the default Feed
//   multiply(panel, length)      chain the blocks that cover `length` values of K
//   row(pair), column(pair)      where in the tile this thread's pair of outputs lies
//   get(pair), set(pair, value)  the accumulator
struct MethodDefaults {
  template <class Method> using Feed = ThroughRegisters<Method>;
  // It may change c in shared memory, the totals after each run, and the results in shared memory.
  INLINE static void after_loading_c(TileEnds&) {}
  template <class Gemm> INLINE static void after_promotion(Gemm&) {}
  INLINE static void before_storing(TileEnds&) {}
  // A method whose instructions run on by themselves is told where it stands. Once it has settled after a chain, its
  // accumulator can be read, and if it clears itself, the next chain starts from +0.
  INLINE void begin_chain() {}
  INLINE void end_chain() {}
  INLINE void settle() {}
  static constexpr bool kRunsOn = false, kClearsItself = false;
  // Whether it has `set_up(panel)`, which the producers call for every panel before they fill any.
  static constexpr bool kSetsUp = false;
};

// Only the usual Feed reads a row-major b in place.
template <class Feed> constexpr bool kIsUsual = false;
template <class Method> constexpr bool kIsUsual<ThroughRegisters<Method>> = true;

template <class Method> struct Gemm {
  using Panel = typename Method::Panel;
  struct Header {
    LineStarts starts;
    float scales[kBuffers][kLines];
    Signals signals;
    Position position;  // kept here, it takes no registers during the walk
  };
  static_assert(sizeof(Header) <= kHeaderBytes && sizeof(Panel) <= kPanelBytes, "the record must reserve the room");

  const Job& job;
  Method method;
  float2 held_totals[kHoldTotals ? kPairs : 1];

  // Shared memory holds the header, the panels, and the totals unless registers do. The outputs are there only before
  // and after the panels are used, and lie over them and the totals.
  INLINE static Header& header() { return *(Header*)shared_memory(); }
  INLINE static Panel& panel(int buffer) { return *(Panel*)(shared_memory() + kHeaderBytes + buffer * kPanelBytes); }
  INLINE static Outputs& outputs() { return *(Outputs*)&panel(0); }
  INLINE static float2& output(int pair) { return (float2&)outputs()[Method::row(pair)][Method::column(pair)]; }
  INLINE float2& total(int pair) {
    return kHoldTotals ? held_totals[pair] : ((float2*)&panel(kBuffers))[pair * kThreads + threadIdx.x];
  }
  INLINE TileEnds ends() const { return TileEnds(job, outputs(), header().position); }

  INLINE Span start() {
    TileEnds ends(job, outputs(), Position(job));
    if (threadIdx.x == 0) header().position = ends.position;
    header().starts.fill(ends.member, ends.position);
    if (kProducers) header().signals.prepare();
    float2 c[kPairs] = {};
    if (ends.has_c()) {
      ends.load_c();
      method.after_loading_c(ends);
      EACH(pair, kPairs) c[pair] = output(pair);
    }
    barrier_wait(0, kThreads + kProducers);
    if (kProducers) header().signals.free_all();
    const bool into_chain = ends.c_starts_chain();
    if (job.run)
      EACH(pair, kPairs) total(pair) = into_chain ? float2{} : c[pair];
    EACH(pair, kPairs) method.set(pair, into_chain ? c[pair] : float2{});
    return Span(job, ends.position.part);
  }

  INLINE static void set_up_panels() {
    if constexpr (Method::kSetsUp) {
#pragma unroll 1
      for (int buffer = 0; buffer < kBuffers; ++buffer) {
        if constexpr (kProducers > 0) header().signals.free[buffer].wait(0);
        Method::set_up(panel(buffer));
      }
      if constexpr (Method::kRunsOn) publish_to_wgmma();
    }
  }

  INLINE void stage_and_multiply(Span walk) {
    ThroughRegisters<Method> feed(job, header().starts, walk);
    set_up_panels();
    for (int buffer = 0; walk.length;) {
      bool ends_chain;
      do {
        const Move move(job, walk);
        buffer = (buffer + 1) % kBuffers, ends_chain = move.ends_chain;
        if (kBuffers == 1) __syncthreads();
        feed.fill(panel(buffer), header().scales[buffer], move, nullptr);
        __syncthreads();
        method.multiply(panel(buffer), move.now.length);
      } while (!ends_chain);
      if (job.run) promote(header().scales[buffer]);
    }
  }

  template <class Feed> INLINE static void only_stage(const Job& job, Span walk) {
    Feed feed(job, header().starts, walk);
    feed.prepare(header().position);
    set_up_panels();
    for (Handoff handoff(header().signals); walk.length; handoff.advance()) {
      const Move move(job, walk);
      handoff.wait_until_free();
      feed.fill(panel(handoff.buffer), header().scales[handoff.buffer], move, &handoff.full());
    }
    wait_for_copies();
  }

  INLINE void only_multiply(Span walk) {
    for (Handoff handoff(header().signals); walk.length;) {
      int buffer;
      method.begin_chain();
      do {
        int left = walk.left_before_stop();
        do {
          buffer = handoff.buffer;
          if (!Method::kRunsOn) handoff.release_previous();
          handoff.wait_until_full();
          method.multiply(panel(buffer), min(left, kDepth));
          if (Method::kRunsOn) handoff.release_previous();  // only now is nothing left running on it
          handoff.advance();
        } while ((left -= kDepth) > 0);
      } while (!walk.pass_stop(job));
      method.end_chain();
      job.run ? promote(header().scales[buffer]) : method.settle();
    }
  }

  // What can be done before the run has ended comes before `settle`.
  INLINE void promote(const float* scales) {
    const auto each_total = [&](auto add) {
      method.settle();
      EACH(pair, kPairs) {
        const float2 run = method.get(pair), sum = total(pair);
        total(pair) = {add(run.x, pair, 0, sum.x), add(run.y, pair, 1, sum.y)};
        if (!Method::kClearsItself) method.set(pair, {});
      }
    };
    const auto scaled = [&](auto add) {
      each_total([&](float run, int pair, int which, float sum) {
        return add(run, scales[Method::row(pair)], scales[kTileM + Method::column(pair) + which], sum);
      });
    };
    // Each case is compiled on its own, with no choice left inside.
    static_assert(kPromotionCount == 5, "each promotion needs its case");
    if (kHasOwnPromotion) {
      scaled([](float run, float a, float b, float sum) { return own_promotion(run, a, b, sum); });
    } else if (job.promotion == kUnscaled) {
      each_total([](float run, int, int, float sum) { return __fadd_rn(sum, run); });
    } else if (one_scale_for_all_columns(job)) {
      float both[kPairs];
      EACH(pair, kPairs) both[pair] = __fmul_rn(scales[Method::row(pair)], scales[kTileM]);
      each_total([&](float run, int pair, int, float sum) { return __fmaf_rn(run, both[pair], sum); });
    } else if (job.promotion == kTogether) {
      scaled([](float run, float a, float b, float sum) { return __fmaf_rn(run, __fmul_rn(a, b), sum); });
    } else if (job.promotion == kAFirst) {
      scaled([](float run, float a, float b, float sum) { return __fmaf_rn(__fmul_rn(run, a), b, sum); });
    } else {
      scaled([](float run, float a, float b, float sum) { return __fmaf_rn(__fmul_rn(run, b), a, sum); });
    }
    method.after_promotion(*this);
  }

  INLINE void finish() {
    float2 results[kPairs];
    if (job.run)
      EACH(pair, kPairs) results[pair] = total(pair);
    else
      EACH(pair, kPairs) results[pair] = method.get(pair);
    Workers::sync();
    ScaleLoader<Workers> scales;
    if (job.scales_at_end) scales.fetch(job, header().starts, 0);
    EACH(pair, kPairs) output(pair) = results[pair];
    if (job.scales_at_end) scales.stage(header().scales[0]);
    Workers::sync();
    TileEnds tile = ends();
    Method::before_storing(tile);
    tile.store(header().scales[0]);
  }

  INLINE explicit Gemm(const Job& job) : job(job) {}

  INLINE static void run(const Job& job) {
    if constexpr (kProducers == 0) {
      Gemm gemm(job);
      gemm.stage_and_multiply(gemm.start());
      gemm.finish();
    } else if (warp_index() < kThreads / 32) {
      take_registers<kWorkerRegisters>();
      Gemm gemm(job);
      gemm.only_multiply(gemm.start());
      gemm.finish();
    } else {
      give_up_registers<kProducerRegisters>();
      barrier_wait(0, kThreads + kProducers);
      const Span first(job, uniform(header().position.part));
      using Feed = typename Method::template Feed<Method>;
      if (!kIsUsual<Feed> && kReadsAcross && job.b_across) only_stage<ThroughRegisters<Method>>(job, first);
      else only_stage<Feed>(job, first);
    }
  }
};

// Code for Blackwell takes a few more registers, and would spill at the same residency.
constexpr int kResident = kResidentBlocks - (__CUDA_ARCH__ >= 1000 && kResidentBlocks > 2);

#define MATMUL_KERNEL(Method)                                                    \
  extern "C" __global__ void __launch_bounds__(kThreads + kProducers, kResident) \
      matmul(const __grid_constant__ Job job) {                                  \
    __builtin_assume(threadIdx.x < kThreads + kProducers);                       \
    Gemm<Method>::run(job);                                                      \
  }
