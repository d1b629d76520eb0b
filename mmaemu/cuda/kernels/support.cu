// The small kernels around a matmul. In most, each thread takes one element of [batch, m, n].
#include "epilogue.cuh"

#define SUPPORT_KERNEL(name) extern "C" __global__ void __launch_bounds__(256) name(const __grid_constant__ Job job)

// The host keeps a launch under 2^31 elements.
struct Element {
  u32 index = blockIdx.x * 256 + threadIdx.x, flat, row, column;

  INLINE explicit Element(const Job& job)
      : flat(index / job.n / job.m), row(index / job.n % job.m), column(index % job.n) {}
  INLINE bool exists(const Job& job) const { return flat < (u32)job.batch[0] * job.batch[1] * job.batch[2]; }
};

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

// Copy a's [m, k] codes into aligned rows of whole sectors. A thread block takes 32 rows x 8 sectors, reads them along
// whichever axis is closer in memory, and passes them through shared memory to write them along the rows.
template <int kSize> INLINE void align_rows_of(const Job& job) {
  constexpr int kPerSector = 32 / kSize;
  const auto tile = (uint4(*)[17])shared_memory();
  const u32 tall = ceil_div(job.m, 32), wide = ceil_div(job.k, 8 * kPerSector);
  const Member member(job, blockIdx.x / (tall * wide));
  const Matrix from = member[kA], to = member[kOut];
  const bool down = llabs(from.row_stride) < llabs(from.column_stride);
  const u32 place = blockIdx.x % (tall * wide);  // the blocks follow one another along that axis too
  const int top = (down ? place % tall : place / wide) * 32,
            left = (down ? place / tall : place % wide) * 8 * kPerSector;
  const int row = down ? threadIdx.x % 32 : threadIdx.x / 8, sector = down ? threadIdx.x / 32 : threadIdx.x % 8;
  const int k = left + sector * kPerSector;
  u32 words[8];
  read_sector<kSize>(words, from.at(top + row, k), from.column_stride, top + row < job.m ? job.k - k : 0, k > 0);
  EACH(half, 2)
    tile[row][2 * sector + half] = {words[4 * half], words[4 * half + 1], words[4 * half + 2], words[4 * half + 3]};
  __syncthreads();
  EACH(half, 2) {
    const int row = half * 16 + threadIdx.x / 16, chunk = threadIdx.x % 16;
    if (top + row < job.m && left + chunk / 2 * kPerSector < job.k)
      ((uint4*)to.at(top + row, left))[chunk] = tile[row][chunk];
  }
}

SUPPORT_KERNEL(align_rows) {
  if (job.source.size == 1) align_rows_of<1>(job);
  else if (job.source.size == 2) align_rows_of<2>(job);
  else align_rows_of<4>(job);
}

SUPPORT_KERNEL(add_parts) {
  const Element element(job);
  if (!element.exists(job)) return;
  const Member member(job, element.flat);
  const u8* first = member[kPartials].at(element.row, element.column);
  const auto part = [&](int index) { return __ldg((const float*)(first + index * job.part_stride)); };
  // As `Order.groups`.
  const int last = job.parts - 1, half = ceil_div(job.parts, 2);
  float sum = part(job.pairwise ? last : 0);
  if (job.pairwise) {
    for (int index = 0; index < half; ++index)
      sum = __fadd_rn(sum, index + half < last ? __fadd_rn(part(index), part(index + half)) : part(index));
  } else {
#pragma unroll 4
    for (int index = 1; index <= last; ++index) sum = __fadd_rn(sum, part(index));
  }
  const Strip strip = {(int)element.row, (int)element.column, 1};
  const auto scale = [&](bool of_b, int line) { return (const float*)first_scale(member, of_b, line); };
  float y[] = {sum};
  Epilogue(member).apply(y, strip, scale(false, element.row), scale(true, element.column));
  member[kOut].write(y, strip, job.out, false);
}

// With K = 0 the result is c, bit for bit.
SUPPORT_KERNEL(copy_c) {
  const Element element(job);
  if (!element.exists(job)) return;
  const Member member(job, element.flat);
  const u32 code = load_code(member[kC].at(element.row, element.column), job.out.size);
  store_code(member[kOut].at(element.row, element.column), job.out.size, code);
}

INLINE double load_real(const u8* address, Format format) {
  return format.size == 8 ? __ldg((const double*)address) : decode(load_code(address, format.size), format);
}

// c, in the source format, times the bias, or the constant where there is none.
SUPPORT_KERNEL(quantize) {
  const Element element(job);
  if (!element.exists(job)) return;
  const Member member(job, element.flat);
  const auto at = [&](int slot) { return member[slot].at(element.row, element.column); };
  const double scale = job.data[kBias] ? load_real(at(kBias), job.bias) : job.constant;
  store_code(at(kOut), job.out.size, encode_saturated(__dmul_rn(load_real(at(kC), job.source), scale), job.out));
}

// Consecutive codes, starting from the constant.
SUPPORT_KERNEL(count_up) {
  const Element element(job);
  if (!element.exists(job)) return;
  const u32 code = (u32)job.constant + element.index;
  store_code(Member(job, element.flat)[kOut].at(element.row, element.column), job.out.size, code);
}

// Where c and the bias hold different codes: out[0] counts them and out[1] keeps the first index.
SUPPORT_KERNEL(compare) {
  const Element element(job);
  if (!element.exists(job)) return;
  const Member member(job, element.flat);
  const auto code = [&](int slot) { return load_code(member[slot].at(element.row, element.column), job.source.size); };
  if (code(kC) == code(kBias)) return;
  atomicAdd((u32*)job.data[kOut], 1);
  atomicMin((u32*)job.data[kOut] + 1, element.index);
}
