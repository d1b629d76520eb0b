// Instructions that CUDA C++ cannot spell without headers, with stand-ins for the GPUs that lack them.
#pragma once
#include "base.cuh"

INLINE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

// Read afresh, so that the compiler shares nothing derived from it with other threads' code, and holds no register for
// it.
INLINE u32 thread_index() {
  u32 index;
  asm("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A value that is the same in all lanes, now known to the compiler as such.
INLINE u32 uniform(u32 x) { return __shfl_sync(~0u, x, 0); }
INLINE u32 warp_index() { return uniform(threadIdx.x / 32); }

INLINE void barrier_wait(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
INLINE void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

INLINE u64 join(u32 low, u32 high) {
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
  return both;
}

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A multiplication that stays where it is written.
INLINE u32 times(u32 x, u32 y) {
  asm volatile("mul.lo.u32 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// Operands are read along K a little at a time, so each load also asks the L2 cache for its neighbours.
INLINE uint4 load_chunk(const u8* address) {
  uint4 words;
  asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address));
  return words;
}

INLINE u32 load_word(const u8* address) {
  u32 word;
  asm volatile("ld.global.nc.L2::128B.u32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

INLINE void prefetch(const u8* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// (x & kKeep) | kSet in one instruction, where the compiler would spend two.
template <u32 kKeep, u32 kSet> INLINE u32 keep_and_set(u32 x) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "n"(kKeep), "n"(kSet));
  return x;
}

// x with its magnitude raised to a positive bound. A NaN gives the bound.
INLINE float at_least(float x, float bound) {
#if __CUDA_ARCH__ >= 860
  asm("max.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
#else
  return copysignf(fmaxf(fabsf(x), bound), x);
#endif
}

INLINE float from_half(u16 code) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
  return x;
}

INLINE u16 to_half(float x) {
  u16 code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
}

// Like to_half, this gives 0x7fff for every NaN.
INLINE u16 to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  u32 codes;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(codes) : "f"(x));
  return codes;
#else
  return x == x ? (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16 : 0x7fff;
#endif
}

// "Halves" are two fp16 values in a word.
INLINE u32 halves_times(u32 halves, u32 factors) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(factors));
  return halves;
}

// A word's upper 16 bits, without the integer pipe.
INLINE u32 upper_bits_of(u32 word) {
  asm("dp2a.lo.u32.u32 %0, %0, %1, %2;" : "+r"(word) : "r"(0x100), "r"(0));
  return word;
}

INLINE float upper_half_of(u32 halves) {
  float x;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high; }" : "=f"(x) : "r"(halves));
  return x;
}

// These widen the lower or upper two of four codes.
INLINE u32 halves_from_e5m2(u32 codes, bool upper) { return __byte_perm(codes, 0, upper ? 0x3424 : 0x1404); }

INLINE u32 halves_from_e4m3(u32 codes, bool upper) {
  u32 halves;
#if __CUDA_ARCH__ >= 890
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(upper ? high : low));
#else
  // Move the fields into place, let the all-ones magnitude carry into an all-ones exponent, and mend the bias.
  const u32 spread = halves_from_e5m2(codes, upper), magnitudes = spread >> 1 & 0x3f803f80;
  const u32 unbiased = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  halves = halves_times(unbiased, 0x5c005c00);
#endif
  return halves;
}

INLINE u32 halves_nonzero_mask(u32 halves) {
  u32 mask;
  asm("set.ne.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(halves), "r"(0));
  return mask;
}

// The halves' magnitudes, raised to positive bounds.
INLINE u32 halves_at_least(u32 halves, u32 bounds) {
#if __CUDA_ARCH__ >= 800
  asm("abs.f16x2 %0, %0; max.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(bounds));
  return halves;
#else
  return __vmaxu2(halves & 0x7fff7fff, bounds);
#endif
}

// d += a * b on a 16 x 8 tile and 16 of K.
INLINE void mma_fp16(float* d, uint4 a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

#if __CUDA_ARCH__ >= 800
INLINE void mma_bf16(float* d, uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#endif

// Four 8 x 16-byte matrices, each row named by one lane.
INLINE uint4 load_matrices(const uint4* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}
