// What the kernels built on Hopper's wgmma share.
#pragma once
#include "generated/instructions.h"

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning = 0> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}
// Keeps the compiler from moving a register's uses across the calls above.
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

enum Swizzle : u32 { kNoSwizzle = 0, kSwizzle128 = 1 };

// An address in shared memory, in units of 16 bytes.
INLINE u32 units_of(const void* pointer) { return shared_address(pointer) >> 4 & 0x3fff; }

// An operand as 8-line x 16-byte matrices, which lie `along_k` and `across` units apart.
INLINE u64 descriptor(u32 first, u32 along_k, u32 across, Swizzle swizzle) {
  return join(first + (along_k << 16), across | swizzle << 30);
}

template <class Word> INLINE void pin_all(Word* words, int count) {
  EACH(index, count) pin(words[index]);
}
