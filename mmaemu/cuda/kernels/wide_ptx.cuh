// Instructions for the family `wide`, from Ampere on.
#pragma once
#include "ptx.cuh"

// Have x worked out by here. The compiler would put that off until its use, and then wait for it.
INLINE void settle_here(u32& x) { asm volatile("" : "+r"(x)); }

// One instruction, even where the compiler sees a way to spend two.
INLINE u32 multiply_add(u32 x, u32 y, u32 z) {
  asm("mad.lo.u32 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

// These take halves as integers from 0 to 0x7bff, which fp16 puts in the same order.
INLINE u32 halves_max(u32 x, u32 y) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

INLINE u32 halves_max_of_sums(u32 x, u32 y, u32 least) {
#if __CUDA_ARCH__ >= 900
  asm("{ .reg .b32 sum; add.s16x2 sum, %1, %2; max.s16x2 %0, sum, %0; }" : "+r"(least) : "r"(x), "r"(y));
  return least;
#else
  return halves_max(x + y, least);
#endif
}

// d += a * b on a 16 x 8 tile and 4 * kCount of K: a chain of IEEE FMAs that round toward zero.
template <int kCount>
INLINE void mma_fp64(double& d0, double& d1, double& d2, double& d3, const double2* a, const double* b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kCount == 4)
    asm("mma.sync.aligned.m16n8k16.row.col.rz.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7,%8,%9,%10,%11},"
        "{%12,%13,%14,%15}, {%0,%1,%2,%3};"
        : "+d"(d0), "+d"(d1), "+d"(d2), "+d"(d3)
        : "d"(a[0].x), "d"(a[0].y), "d"(a[1].x), "d"(a[1].y), "d"(a[2].x), "d"(a[2].y), "d"(a[3].x), "d"(a[3].y),
          "d"(b[0]), "d"(b[1]), "d"(b[2]), "d"(b[3]));
  else if constexpr (kCount == 2)
    asm("mma.sync.aligned.m16n8k8.row.col.rz.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+d"(d0), "+d"(d1), "+d"(d2), "+d"(d3)
        : "d"(a[0].x), "d"(a[0].y), "d"(a[1].x), "d"(a[1].y), "d"(b[0]), "d"(b[1]));
  else
    asm("mma.sync.aligned.m16n8k4.row.col.rz.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+d"(d0), "+d"(d1), "+d"(d2), "+d"(d3)
        : "d"(a[0].x), "d"(a[0].y), "d"(b[0]));
#else
  const auto eight_rows = [](double& left, double& right, double a, double b) {
    asm("mma.sync.aligned.m8n8k4.row.col.rz.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(left), "+d"(right)
        : "d"(a), "d"(b));
  };
  EACH(index, kCount) eight_rows(d0, d1, a[index].x, b[index]), eight_rows(d2, d3, a[index].y, b[index]);
#endif
}
