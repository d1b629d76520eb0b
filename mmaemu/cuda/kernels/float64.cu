// The float64 product, as in arithmetic/float64.py: one fused multiply-add after another along K.
#include "tiled.cuh"
#include "generated/Float64Arguments.h"

constexpr int kSide = 64, kDepth = 16, kShare = 4, kApart = kSide / kShare;  // a thread takes lines kApart apart
using Panel = double[kDepth][kSide + 1];

// Past K, a holds -0 and b +0: their product changes no sum.
INLINE void stage(Panel& panel, const u8* first, i64 line_stride, i64 step, int lines, int depth, double padding) {
  const bool along_k = llabs(step) <= llabs(line_stride);  // neighbouring threads read neighbouring addresses
  EACH(turn, kDepth * kSide / kBlockThreads) {
    const int index = turn * kBlockThreads + threadIdx.x;
    const int k = along_k ? index % kDepth : index / kSide, line = along_k ? index / kDepth : index % kSide;
    const bool exists = k < depth && line < lines;
    panel[k][line] = exists ? __ldg((const double*)(first + line * line_stride + k * step)) : padding;
  }
}

INLINE u64 quiet(double nan) { return __double_as_longlong(nan) | 1ull << 51; }

// The ordinary cores have another rule for payloads than the tensor cores, so a NaN is worked out again.
__device__ __noinline__ u64 with_payload(const Grid a, const Grid b, double c, int row, int column, int length) {
  u64 sum = __double_as_longlong(c);
  for (int k = 0; k < length; ++k) {
    const double x = a.at<double>(row, k), y = b.at<double>(k, column), z = __longlong_as_double(sum);
    const double result = __fma_rn(x, y, z);
    sum = y != y ? quiet(y) : z != z ? quiet(z) : x != x ? quiet(x)
                 : result != result ? 0xfff8000000000000 : __double_as_longlong(result);
  }
  return sum;
}

OPERATION_KERNEL(float64, Float64Arguments) {
  extern __shared__ Panel panels[];
  const Corner tile(arguments, Element<0, kBlockThreads>(arguments.extent));
  const int top = threadIdx.x / kApart, left = threadIdx.x % kApart;
  const auto exists = [&](int i, int j) { return top + i * kApart < tile.rows && left + j * kApart < tile.columns; };
  const auto c = [&](int i, int j) {
    return tile.c.first && exists(i, j) ? tile.c.at<double>(top + i * kApart, left + j * kApart) : 0.0;
  };
  double sums[kShare][kShare];
  EACH(i, kShare) EACH(j, kShare) sums[i][j] = c(i, j);
  for (int start = 0; start < arguments.k; start += kDepth) {
    const int depth = arguments.k - start;
    __syncthreads();
    stage(panels[0], &tile.a.at<u8>(0, start), tile.a.down, tile.a.across, tile.rows, depth, -0.0);
    stage(panels[1], &tile.b.at<u8>(start, 0), tile.b.across, tile.b.down, tile.columns, depth, 0.0);
    __syncthreads();
    EACH(k, kDepth) EACH(i, kShare) EACH(j, kShare) {
      sums[i][j] = __fma_rn(panels[0][k][top + i * kApart], panels[1][k][left + j * kApart], sums[i][j]);
    }
  }
  EACH(i, kShare) EACH(j, kShare) {
    if (!exists(i, j)) continue;
    const int row = top + i * kApart, column = left + j * kApart;
    const double sum = arguments.padded && sums[i][j] == 0 ? 0.0 : sums[i][j];
    tile.out.at<u64>(row, column) =
        sum == sum ? __double_as_longlong(sum) : with_payload(tile.a, tile.b, c(i, j), row, column, arguments.k);
  }
}
