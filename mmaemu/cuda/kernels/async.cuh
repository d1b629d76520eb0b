// Instructions for threads that keep a pace of their own. Only Hopper's kernels use them.
#pragma once
#include "ptx.cuh"

// Groups of four warps on Hopper can trade registers. A count of 0 leaves them as they are.
template <int kCount> INLINE void take_registers() {
  if constexpr (kCount > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount> INLINE void give_up_registers() {
  if constexpr (kCount > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Copies from global to shared memory that run on by themselves.
// Neighbouring chunks that do not stay neighbours are twice as quick through the L1 cache.
template <bool kSpreads> INLINE void copy_chunk(uint4* to, const u8* from) {
  const u32 address = shared_address(to);
  if (kSpreads) asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  else asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}
// The rest of the chunk is filled with zeros.
INLINE void copy_part_of_chunk(uint4* to, const u8* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}
INLINE void copy_word(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A barrier in shared memory. A round ends when the expected threads have arrived, and any thread can wait for that.
class Signal {
  u64 state;

 public:
  INLINE void expect(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory");
  }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  // The round also waits for the copies that this thread has started.
  INLINE void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Only a round's parity counts.
  INLINE void wait(u32 round) {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again; }" ::"r"(
            shared_address(this)),
        "r"(round)
        : "memory");
  }
};

// PTX requires this between ordinary writes to a panel, cp.async among them, and the wgmma that reads it.
INLINE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
