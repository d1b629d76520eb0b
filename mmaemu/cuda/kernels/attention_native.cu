// `native`: both products on the device's own instruction, with scores and outputs in registers. A thread block takes
// one part of the keys for some rows that share k and v, and each warp 16 of those.
// A query's rows, one for each head of the group, are neighbours.
#include "async.cuh"
#include "generated/NativeArguments.h"
#include "softmax.cuh"
#include "warpgroup.cuh"

constexpr int kThreads = 2 * kRows, kRowsTogether = kWgmma ? 64 : 16;
static_assert(!(kWgmma && kRestarts), "kernels whose chains restart use the half instruction");

// Lines of codes, in slabs with 128 bytes of each, in the layout that wgmma calls the 128-byte swizzle. It also keeps
// ldmatrix clear of bank conflicts.
template <int kLines, int kWidth> struct Staged {
  static constexpr int kChunks = kWidth / 8;
  uint4 chunks[kChunks / 8][kLines][8];

  INLINE uint4* at(u32 line, u32 chunk) { return &chunks[chunk / 8][line][(chunk ^ line) % 8]; }

  // For wgmma, from a multiple of 8 lines, with K running along the lines or else across them.
  INLINE u64 operand(u32 line, u32 chunk, bool along) const {
    return descriptor(units_of(&chunks[chunk / 8][line][chunk % 8]), along ? 1 : 8 * kLines, 64, kSwizzle128);
  }

  // All but the first `width` codes of the first `lines` lines are zeros.
  template <class Start> INLINE void fetch(Start start_of, i64 stride, int lines, int width, bool in_chunks) {
    static_assert(kChunks % 8 == 0 && 8 * kLines % kThreads == 0, "threads take equal shares");
    const auto each_chunk = [&](u32 turn, auto visit) {
      constexpr u32 kLinesAtOnce = kThreads / 8, kTurns = kLines / kLinesAtOnce;
      const u32 line = turn % kTurns * kLinesAtOnce + threadIdx.x / 8, chunk = turn / kTurns * 8 + threadIdx.x % 8;
      visit(*at(line, chunk), int(line), int(8 * chunk));
    };
    if (in_chunks) {
      EACH(turn, kLines * kChunks / kThreads)
        each_chunk(turn, [&](uint4& chunk, int line, int first) {
          const bool exists = line < lines && first < width;
          copy_part_of_chunk(&chunk, start_of(exists ? line : 0) + (first < width ? 2 * first : 0), exists ? 16 : 0);
        });
      return;
    }
#pragma unroll 1
    for (int turn = 0; turn < kLines * kChunks / kThreads; ++turn)
      each_chunk(turn, [&](uint4& chunk, int line, int first) {
        chunk = gather_chunk<2>(start_of(line) + first * stride, stride, line < lines ? width - first : 0);
      });
  }
};

INLINE void wait_until_staged() {
  wait_for_copies();
  if constexpr (kWgmma) publish_to_wgmma();
  __syncthreads();
}

template <int kCount, class Issue> INLINE void with_wgmma(float (&sums)[kCount][4], Issue issue) {
  pin_all(sums[0], 4 * kCount);
  wgmma_begin(), issue(), wgmma_commit(), wgmma_wait();
  pin_all(sums[0], 4 * kCount);
}

struct Shared {
  Staged<kRows, kDim> q;
  Staged<kTile, kDim> k;
  Staged<kTile, kValueDim> v;
};
static_assert(sizeof(Shared) == kSharedBytes, "attention.py must reserve the room");

INLINE uint4 load_transposed_matrices(const uint4* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

#define HALF_MMA(type)                                                                                          \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
      : "r"(half ? a.z : a.x), "r"(half ? a.w : a.y), "r"(half ? b1 : b0))

INLINE void multiply(float* d, uint4 a, u32 b0, u32 b1) {
  if (!kHalvesInstruction) return is_fp16(kFormat) ? mma_fp16(d, a, b0, b1) : mma_bf16(d, a, b0, b1);
  EACH(half, 2) {
    if (is_fp16(kFormat)) HALF_MMA("f16");
    else HALF_MMA("bf16");
  }
}

// Accumulators come in fours: two neighbouring columns of row g, then the same of row g + 8.
struct Attention {
  const NativeArguments& given;
  const KeyWalk& walk = given.walk;
  Shared& shared = *(Shared*)shared_memory();
  const int lane = threadIdx.x % 32, warp_row = warp_index() * 16, group_row = warp_row & -kRowsTogether;
  const int rows = given.queries * given.group, down = ceil_div(rows, kRows);
  const int first_row = (down - 1 - blockIdx.x % down) * kRows;  // under a causal mask, the longest first
  const int part = blockIdx.x / down % given.parts, shared_head = blockIdx.x / down / given.parts;
  Row states[2];
  float out[kValueDim / 8][4] = {};

  INLINE int own_row(int half) const { return first_row + warp_row + 8 * half + lane / 4; }
  INLINE int query_of(int row) const { return min(row, rows - 1) / given.group; }

  INLINE u8* start_of(const Strided& array, int head = 0, int line = 0) const {
    const i64* const strides = array.strides;
    const int member = shared_head / given.kv_heads, kv_head = shared_head % given.kv_heads;
    return array.data + member * strides[0] + kv_head * strides[1] + head * strides[2] + line * strides[3];
  }
  INLINE u8* row_in(const Strided& array, int row) const { return start_of(array, row % given.group, query_of(row)); }

  template <class Lines> INLINE void fetch(Lines& lines, const Strided& array, int key, int width) {
    const u8* const first = start_of(array, 0, key);
    const auto start = [&](int line) { return first + line * array.strides[3]; };
    lines.fetch(start, array.strides[4], walk.keys - key, width, given.in_chunks);
  }

  INLINE void run() {
    const int first = part * walk.share, stop = min(first + walk.share, visited(walk, query_of(first_row + kRows - 1)));
    if (stop <= first) return;
    const int tiles = ceil_div(stop - first, kTile), move = walk.backward ? -kTile : kTile;
    const int own_stop = first_row + group_row < rows ? min(stop, visited(walk, query_of(first_row + group_row))) : 0;
    int key = walk.backward ? first + (tiles - 1) * kTile : first, step = 0;
    const auto start_of_q = [&](int line) { return row_in(given.q, first_row + line); };
    shared.q.fetch(start_of_q, given.q.strides[4], rows - first_row, given.dim, given.in_chunks);
    fetch(shared.k, given.k, key, given.dim);
    for (int left = tiles; left; --left, key += move) {
      uint4 weights[kTile / 16];
      wait_until_staged();
      fetch(shared.v, given.v, key, walk.value_dim);
      if (key < own_stop) weigh(weights, key, step++);
      wait_until_staged();
      if (left > 1) fetch(shared.k, given.k, key + move, given.dim);
      if (key < own_stop) add_values(weights, own_stop - key);
    }
    EACH(half, 2) given.parts > 1 ? store_part(half) : store_result(half);
  }

  INLINE void weigh(uint4 (&weights)[kTile / 16], int key, int step) {
    float x[kTile / 8][4] = {};
    if constexpr (kWgmma) {
      with_wgmma(x, [&] {
        EACH(k, kDim / 16)
          add_scores(x[0], shared.q.operand(group_row, 2 * k, true), shared.k.operand(0, 2 * k, true), k);
      });
    } else {
      EACH(k, kDim / 16) {
        const uint4 a = load_matrices(shared.q.at(warp_row + lane % 16, 2 * k + lane / 16));
        EACH(n, kTile / 16) {
          const uint4 b = load_matrices(shared.k.at(16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
          multiply(x[2 * n], a, b.x, b.y), multiply(x[2 * n + 1], a, b.z, b.w);
        }
      }
    }
    EACH(half, 2) {
      const i64 stride = given.mask.strides[4];
      const Biases biases = {row_in(given.mask, own_row(half)) + key * stride, stride};
      const int seen = min(walk.seen + query_of(own_row(half)), walk.keys) - key;
      states[half].weigh(walk, [&](int own) -> float& { return x[own / 2][2 * half + own % 2]; }, biases, seen, step);
    }
    EACH(k, kTile / 16) {
      const auto codes = [&](int n, int half) { return narrowed(x[2 * k + n][2 * half], x[2 * k + n][2 * half + 1]); };
      weights[k] = {codes(0, 0), codes(0, 1), codes(1, 0), codes(1, 1)};
    }
  }

  // The warp visits `keys` more keys, this tile's included.
  INLINE void add_values(const uint4 (&weights)[kTile / 16], int keys) {
    const auto chain = [&](float* low, float* high, int n, int k) {
      const uint4 b = load_transposed_matrices(shared.v.at(16 * k + lane % 16, 2 * n + lane / 16));
      multiply(low, weights[k], b.x, b.y), multiply(high, weights[k], b.z, b.w);
    };
    if (!kRestarts) {
      EACH(n, kValueDim / 8)
        EACH(at, 4) out[n][at] = shrunk(out[n][at], states[at / 2].shrink);
      if constexpr (kWgmma) {  // its rows stop only at a tile's end or the last key
        with_wgmma(out, [&] {
          EACH(k, kTile / 16) add_outputs(out[0], weights[k], shared.v.operand(16 * k, 0, false));
        });
      } else {
        EACH(k, kTile / 16)
          if (16 * k < keys)
            EACH(n, kValueDim / 16) chain(out[2 * n], out[2 * n + 1], n, k);
      }
      return;
    }
    const float reciprocals[2] = {formula::reciprocal(states[0].total()), formula::reciprocal(states[1].total())};
    EACH(n, kValueDim / 16) {
      float chains[2][4] = {};
      EACH(k, kTile / 16)
        if (16 * k < keys) chain(chains[0], chains[1], n, k);
      EACH(at, 8) {
        float& earlier = out[2 * n + at / 4][at % 4];
        const float shrink = states[at % 4 / 2].shrink, sum = chains[at / 4][at % 4];
        earlier = keys > kTile ? formula::joined(earlier, shrink, sum)
                               : formula::result(earlier, shrink, sum, reciprocals[at % 4 / 2]);
      }
    }
  }

  INLINE void store_result(int half) {
    const float reciprocal = formula::reciprocal(states[half].total());
    const auto result = [&](float x) { return kRestarts ? x : formula::result(0, 0, x, reciprocal); };
    if (own_row(half) >= rows) return;
    u16* const codes = (u16*)row_in(given.out, own_row(half));
    EACH(n, kValueDim / 8) {
      const int column = 8 * n + 2 * lane_in_row();
      const u32 both = narrowed(result(out[n][2 * half]), result(out[n][2 * half + 1]));
      if (column >= walk.value_dim) continue;
      if (walk.value_dim % 2 == 0) {
        *(u32*)&codes[column] = both;
      } else {
        codes[column] = both;
        if (column + 1 < walk.value_dim) codes[column + 1] = both >> 16;
      }
    }
  }

  // For attention_finish.
  INLINE void store_part(int half) {
    if (own_row(half) >= rows) return;
    const i64 earlier_rows = (i64)part * given.rows_a_part;
    ((Row*)row_in(given.states, own_row(half)))[earlier_rows * kLanes + lane_in_row()] = states[half];
    float2* const chains = (float2*)((float*)row_in(given.chains, own_row(half)) + earlier_rows * given.pitch);
    EACH(n, kValueDim / 8)
      if (8 * n < walk.value_dim) chains[n * kLanes + lane_in_row()] = {out[n][2 * half], out[n][2 * half + 1]};
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) attention_native(const __grid_constant__ NativeArguments given) {
  Attention{given}.run();
}
