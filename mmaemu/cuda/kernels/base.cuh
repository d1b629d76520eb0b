// Vocabulary for every kernel. NVRTC has no standard headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
// Register arrays need constant indices, so loops over them are always unrolled.
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

template <bool kFirst, class First, class Second> struct Choice {
  using Type = First;
};
template <class First, class Second> struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second> using Either = typename Choice<kFirst, First, Second>::Type;

INLINE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
INLINE constexpr int larger(int x, int y) { return x > y ? x : y; }
INLINE constexpr int smaller(int x, int y) { return x < y ? x : y; }
INLINE constexpr int common_factor(int x, int y) { return y ? common_factor(y, x % y) : x; }

INLINE u32 bits_of(float x) { return __float_as_uint(x); }
INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
INLINE float infinity() { return as_float(0x7f800000); }
INLINE float not_a_number() { return as_float(0x7fffffff); }
INLINE bool is_finite(float x) { return fabsf(x) < infinity(); }

// Powers of two and exponents, within the normal range of the type.
INLINE float float_power(int exponent) { return as_float((exponent + 127) << 23); }
INLINE double double_power(int exponent) { return __hiloint2double((exponent + 1023) << 20, 0); }
INLINE int exponent_of(float x) { return (bits_of(x) >> 23 & 0xff) - 127; }
INLINE int exponent_of(double x) { return (__double2hiint(x) >> 20 & 0x7ff) - 1023; }

INLINE bool is_negative(float x) { return (int)bits_of(x) < 0; }
INLINE bool is_negative(double x) { return __double2hiint(x) < 0; }

// The whole number nearest to x * 2^shift.
INLINE int nearest_integer(float x, int shift) { return __float2int_rn(x * float_power(shift)); }
INLINE int nearest_integer(double x, int shift) { return __double2int_rn(x * double_power(shift)); }

INLINE u32 word_of(uint4 words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}
