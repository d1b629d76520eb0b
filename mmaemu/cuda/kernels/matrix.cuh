// A strided matrix in global memory, read and written a strip at a time.
#pragma once
#include "formats.cuh"

// Neighbouring rows of one column, of which only the first `count` exist.
struct Strip {
  int row, column, count;
};

struct Matrix {
  u8* data;
  i64 row_stride, column_stride;

  INLINE u8* at(i64 row, i64 column) const { return data + row * row_stride + column * column_stride; }

  template <int kLength, class Visit> INLINE void each_in(Strip strip, Visit visit) const {
    u8* address = at(strip.row, strip.column);
    EACH(down, kLength) {
      if (down < strip.count) visit(down, address);
      address += row_stride;
    }
  }

  // Rows that do not exist read as +0.
  template <int kLength> INLINE void read(float (&values)[kLength], Strip strip) const {
    EACH(down, kLength) values[down] = 0;
    each_in<kLength>(strip, [&](int down, const u8* address) { values[down] = __ldg((const float*)address); });
  }

  // The same from float32, float16 or bfloat16.
  template <int kLength> INLINE void read(float (&values)[kLength], Strip strip, Format format) const {
    if (is_fp32(format)) return read(values, strip);
    u16 codes[kLength] = {};
    each_in<kLength>(strip, [&](int down, const u8* address) { codes[down] = __ldg((const u16*)address); });
    EACH(down, kLength) values[down] = is_fp16(format) ? from_half(codes[down]) : as_float((u32)codes[down] << 16);
  }

  // Round to nearest-even. One-byte formats saturate, and the others overflow to Inf. Every NaN gets the format's code.
  template <int kLength> INLINE void write(float (&values)[kLength], Strip strip, Format format) const {
    const auto put = [&](auto encode) {
      decltype(encode(0.f)) codes[kLength];
      EACH(down, kLength) codes[down] = encode(values[down]);
      if (sizeof(codes[0]) == 2 && format.nan_code != 0x7fff)  // which the conversions give
        EACH(down, kLength) codes[down] = values[down] == values[down] ? codes[down] : format.nan_code;
      each_in<kLength>(strip, [&](int down, u8* address) { store(address, codes[down]); });
    };
    if (is_fp32(format)) put([&](float y) { return y == y ? y : as_float(format.nan_code); });
    else if (is_bf16(format)) put([](float y) { return to_bf16(y); });
    else if (is_fp16(format)) put([](float y) { return to_half(y); });
    else put([&](float y) { return (u8)encode_saturated(y, format); });
  }

 private:
  template <class Code> INLINE static void store(u8* address, Code code) { *(Code*)address = code; }
};
