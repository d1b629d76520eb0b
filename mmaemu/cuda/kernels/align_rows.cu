// Copies [rows, k] codes of `size` bytes into aligned rows of whole 32-byte sectors.
#include "elements.cuh"
#include "generated/AlignRowsArguments.h"
#include "matrix.cuh"

// 32 bytes of codes from `first` on, padded with +0 after `count` of them.
template <int kSize>
INLINE void read_sector(u32 (&words)[8], const u8* first, i64 stride, int count, bool follows_codes) {
  constexpr int kPerSector = 32 / kSize;
  // Between other codes of a contiguous row, it is safe to read the aligned words around it.
  if (stride == kSize && follows_codes && count >= kPerSector + 4) {
    const u32 skew = (u64)first % 4, *around = (const u32*)(first - skew);
    u32 aligned[9];
    EACH(word, 9) aligned[word] = __ldg(around + word);
    EACH(word, 8) words[word] = __funnelshift_r(aligned[word], aligned[word + 1], 8 * skew);
    return;
  }
  EACH(word, 8) words[word] = 0;
  EACH(index, kPerSector) {
    if (index < count) words[index * kSize / 4] |= load_code(first + index * stride, kSize) << index * kSize % 4 * 8;
  }
}

// A thread block takes 32 rows x 8 sectors, reads them along whichever axis is closer in memory, and passes them
// through shared memory to write them along the rows.
template <int kSize> INLINE void align_rows_of(const AlignRowsArguments& arguments) {
  constexpr int kPerSector = 32 / kSize;
  const auto tile = (uint4(*)[17])shared_memory();
  const int rows = arguments.extent.lengths[kAxes - 2], length = arguments.extent.lengths[kAxes - 1];
  const u32 tall = ceil_div(rows, 32), wide = ceil_div(length, 8 * kPerSector);
  const Element<2> member(arguments.extent, blockIdx.x / (tall * wide));
  const auto matrix = [&](const Strided& array) {
    return Matrix{member.in(array), array.strides[kAxes - 2], array.strides[kAxes - 1]};
  };
  const Matrix from = matrix(arguments.codes), to = matrix(arguments.out);
  const bool down = llabs(from.row_stride) < llabs(from.column_stride);
  const u32 place = blockIdx.x % (tall * wide);  // the blocks follow one another along that axis too
  const int top = (down ? place % tall : place / wide) * 32,
            left = (down ? place / tall : place % wide) * 8 * kPerSector;
  const int row = down ? threadIdx.x % 32 : threadIdx.x / 8, sector = down ? threadIdx.x / 32 : threadIdx.x % 8;
  const int k = left + sector * kPerSector;
  u32 words[8];
  read_sector<kSize>(words, from.at(top + row, k), from.column_stride, top + row < rows ? length - k : 0, k > 0);
  EACH(half, 2)
    tile[row][2 * sector + half] = {words[4 * half], words[4 * half + 1], words[4 * half + 2], words[4 * half + 3]};
  __syncthreads();
  EACH(half, 2) {
    const int row = half * 16 + threadIdx.x / 16, chunk = threadIdx.x % 16;
    if (top + row < rows && left + chunk / 2 * kPerSector < length)
      ((uint4*)to.at(top + row, left))[chunk] = tile[row][chunk];
  }
}

OPERATION_KERNEL(align_rows, AlignRowsArguments) {
  if (arguments.size == 1) align_rows_of<1>(arguments);
  else if (arguments.size == 2) align_rows_of<2>(arguments);
  else align_rows_of<4>(arguments);
}
