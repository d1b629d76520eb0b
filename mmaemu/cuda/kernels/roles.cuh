// Producers fill the panels in shared memory, and workers multiply them. This file passes a panel between the two.
// Usually the same threads do both. With kProducers > 0, that many extra threads do nothing but produce, so that each
// group of 128 workers can keep a pace of its own and one's scalar work overlaps another's wgmma, and so that
// a small tile's chain of blocks never waits for its operands.
#pragma once
#include "async.cuh"
#include "job.cuh"

// Barrier 0 is for all threads, barrier 1 for the workers, and the following ones for turns.
struct Workers {
  static constexpr int kCount = kThreads;
  INLINE static u32 index() { return threadIdx.x; }
  INLINE static void sync() { kProducers ? barrier_wait(1, kThreads) : __syncthreads(); }
};

struct ExtraThreads {
  static constexpr int kCount = kProducers;
  INLINE static u32 index() { return thread_index() - kThreads; }
};

using Producers = Either<(kProducers > 0), ExtraThreads, Workers>;

// Deal kItems to the threads of a role, and show `visit` each of this thread's: its place in the share, and the item.
template <class Role, int kItems, class Visit> INLINE void each_own(Visit visit) {
  EACH(share, ceil_div(kItems, Role::kCount)) {
    const u32 item = share * Role::kCount + Role::index() % Role::kCount;  // the % shows the compiler its range
    if (item < kItems) visit(share, item);
  }
}

// Groups of workers issue their wgmma in turn. Left alone they would interleave, finish together, and leave the
// tensor cores idle while all do their scalar work.
struct Turns {
  static constexpr int kGroups = kThreads / 128;
  static constexpr bool kTaken = kGroups > 1;
  const int group = kGroups > 1 ? warp_index() / 4 : 0;

  INLINE Turns() {
    if (group == kGroups - 1) pass();
  }
  INLINE void take() const {
    if (kTaken) barrier_wait(2 + group, 256);
  }
  INLINE void pass() const {
    if (kTaken) barrier_arrive(group == kGroups - 1 ? 2 : 3 + group, 256);
  }
};

// For each panel, one signal that the producers have filled it and one that the workers are done with it.
struct Signals {
  Signal full[kBuffers], free[kBuffers];

  INLINE void prepare() {
    if (threadIdx.x == 0)
      EACH(buffer, kBuffers) full[buffer].expect(kProducers), free[buffer].expect(kThreads);
  }

  // Once c has left the panels. Barrier 0 says as much, but racecheck sees that order only through these signals.
  INLINE void free_all() {
    EACH(buffer, kBuffers) free[buffer].arrive();
  }
};

// A thread's way round the panels.
class Handoff {
  Signals& signals;
  int previous = -1;
  u32 round = 0;

 public:
  int buffer = 0;

  INLINE explicit Handoff(Signals& signals) : signals(signals) {}
  INLINE Signal& full() const { return signals.full[buffer]; }
  INLINE void wait_until_free() const { signals.free[buffer].wait(round); }
  INLINE void wait_until_full() const { full().wait(round); }

  INLINE void release_previous() const {
    if (previous >= 0) signals.free[previous].arrive();
  }

  INLINE void advance() {
    previous = buffer;
    round ^= buffer == kBuffers - 1;
    buffer = buffer == kBuffers - 1 ? 0 : buffer + 1;
  }
};
