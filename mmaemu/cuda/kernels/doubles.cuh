// An aligned sum in float64, one FMA for each term. The methods of the family `wide` share it.
//
// A block's sum starts from an anchor whose last place is the block's grid. Rounding toward zero, an FMA onto it adds
// the floor of its term. Every term is nudged away from zero, too little to reach the next grid point, so the floor of
// a negative one is exactly one unit below its cut value. The anchor starts higher by the count of those.
//
// A "top" is the high word of a float64 between 1.5 and 1.75 times 2^E, where E is the block's largest exponent.
#pragma once
#include "gemm.cuh"
#include "wide_ptx.cuh"

// That leaves room for 2^50 units either way, and a product is below 2^(kAlignedBits + 2).
static_assert((4LL * kBlock + 2) << kAlignedBits <= 1LL << 50, "a block's sum could leave the anchor's binade");

INLINE constexpr int high_word(int exponent) { return (exponent + 1023) << 20; }
constexpr int kExponentField = 0x7ff00000, kOneAndAHalf = 0x80000;
constexpr int kLowestTop = high_word(larger(kFloor, -600)) | kOneAndAHalf;  // so that an anchor is never subnormal

// The usual step, which only cuts a sum to 24 bits, needs a block whose result can neither overflow nor be a rounded
// subnormal. Any other block needs care, and so does every block of another kind of step.
constexpr bool kAlwaysCareful = !is_fp32(kFormatAcc) || kToNearest || kResultBits < 23 || kAlignedBits < 23;

// A running sum: a value of the accumulator's format, nudged by its last bit. Between blocks a huge number stands in
// for an infinity, which would ruin the anchor. No finite product can move it.
class RunningSum {
  static constexpr u32 kHuge = high_word(800), kSign = 1u << 31, kOverflow = high_word(kFormatAcc.bias + 1);
  static constexpr double kLift = 1LL << (52 - kAlignedBits);

  INLINE int high() const { return __double2hiint(value); }
  INLINE int low() const { return __double2loint(value); }

  INLINE void replace_overflow() {
    const bool overflows = 2u * high() - 2 * kOverflow <= 2 * (kExponentField - kOverflow);
    value = __hiloint2double(overflows ? keep_and_set<kSign, kHuge>(high()) : high(), low());
  }

 public:
  double value;  // between `open` and `close`, with the anchor

  INLINE void set(float c) { value = c, replace_overflow(), cut(); }
  INLINE float get() const { return __hiloint2double(high(), low() & ~1); }

  INLINE static u32 top_of(u32 high) { return keep_and_set<kExponentField, kOneAndAHalf>(high); }
  INLINE int top() const { return top_of(high()); }
  // With two others, each given by its upper half.
  INLINE u32 top_with_halves(u32 both) const { return max(max((int)both, (int)(both << 16)), top()); }
  // With a positive number, given by its high word. As float32s, those are in the same order.
  INLINE u32 top_with(u32 other) const { return top_of(bits_of(fmaxf(as_float(other), fabsf(as_float(high()))))); }

  INLINE u32 is_negative() const { return (u32)high() >> 31; }

  // A subnormal counts with the format's least exponent, and an infinity must be real to meet another.
  INLINE void prepare_carefully(int& top) {
    if (high() & kExponentField) top = max(top, high_word(kFormatAcc.min_exponent) | kOneAndAHalf);
    if (top >= (int)kHuge) value *= 0x1p800;
  }

  // `negatives` counts this sum too.
  INLINE void open(int top, u32 negatives) { value = __fma_rz(__hiloint2double(top, negatives), kLift, value); }
  INLINE void close(int top) { value = __fma_rz(__hiloint2double(top, 0), -kLift, value); }

  INLINE void round_carefully() {
    const u32 top = max(high() & kExponentField, high_word(kFormatAcc.min_exponent));
    const double anchor = __hiloint2double(top + ((52 - kResultBits) << 20) | high() & kSign, 0);
    value = (kToNearest ? __dadd_rn(value, anchor) : __dadd_rz(value, anchor)) - anchor;
    replace_overflow();
  }

  INLINE void cut() { value = __hiloint2double(high(), keep_and_set<0xe0000000, 1>(low())); }
};

// A thread has kDown rows and kAcross pairs of columns. Its rows come in neighbouring pairs, unless it has only one.
constexpr int kDown = kShareM / 8, kAcross = kShareN / 8, kLinePairs = kLines / 2;

INLINE int lane_g() { return threadIdx.x / 4 % 8; }
INLINE int lane_t() { return threadIdx.x % 4; }
INLINE int warp_row() { return threadIdx.x / 32 % (kTileM / kShareM) * kShareM; }
INLINE int warp_column() { return threadIdx.x / 32 / (kTileM / kShareM) * kShareN; }

// Where a thread's lines are: a pair of lines, and which of the two.
INLINE int pair_of_row(int i) { return warp_row() / 2 + (kDown == 1 ? lane_g() / 2 : lane_g()) + i / 2 * 8; }
INLINE int side_of_row(int i) { return kDown == 1 ? lane_g() % 2 : i % 2; }
INLINE int pair_of_columns(int j) { return (kTileM + warp_column()) / 2 + lane_t() + 4 * j; }
// The column that this lane feeds to a tensor core lies on side lane_g() % 2 of this pair.
INLINE int fed_pair(int j) { return (kTileM + warp_column()) / 2 + lane_g() / 2 + 4 * j; }

// A number from 0 to 0x7bff for each ChunkPair in a panel.
struct alignas(16) Notes {
  u16 of[kLinePairs][kChunks];

  // Rows that a lacks are never staged, and keep this 0.
  INLINE void clear_rows() {
    each_own<Producers, kTileM / 2 * kChunks>([&](int, int item) { of[item / kChunks][item % kChunks] = 0; });
  }

  // Among this warp's rows, and among its columns.
  INLINE int2 largest() const {
    static_assert(kShareM + kShareN <= 64, "each lane looks at one pair of the warp's lines");
    const u32 line = 2 * (threadIdx.x % 32) % (kShareM + kShareN);
    const bool is_row = line < kShareM;
    using Word = Either<kChunks % 2 == 0, u32, u16>;
    const Word* own = (const Word*)of[(is_row ? warp_row() + line : kTileM + warp_column() + line - kShareM) / 2];
    u32 both = own[0];
    EACH(word, 2 * kChunks / sizeof(Word) - 1) both = halves_max(both, own[word + 1]);
    const int note = max(both & 0xffff, both >> 16);
    return {__reduce_max_sync(~0u, is_row ? note : 0), __reduce_max_sync(~0u, is_row ? 0 : note)};
  }
};

struct SumsInDoubles : MethodDefaults {
  static constexpr bool kSetsUp = kFewRows;
  RunningSum sums[kDown][kAcross][2];

  INLINE static int row(int pair) { return 2 * pair_of_row(pair / kAcross) + side_of_row(pair / kAcross); }
  INLINE static int column(int pair) { return 2 * pair_of_columns(pair % kAcross) - kTileM; }

  INLINE float2 get(int pair) const {
    const RunningSum* both = sums[pair / kAcross][pair % kAcross];
    return {both[0].get(), both[1].get()};
  }

  INLINE void set(int pair, float2 value) {
    RunningSum* both = sums[pair / kAcross][pair % kAcross];
    both[0].set(value.x), both[1].set(value.y);
  }

  // Registers need constant indices. This lets a rolled loop take each pair of columns as the first.
  INLINE void rotate_columns() {
    EACH(i, kDown)
      EACH(which, 2) {
        const RunningSum first = sums[i][0][which];
        EACH(j, kAcross) sums[i][j][which] = j + 1 < kAcross ? sums[i][(j + 1) % kAcross][which] : first;
      }
  }
};

// The block scale of a chunk, which lies within one. Padding takes the code 0.
INLINE Fields scale_of(const ChunkPair& chunks, int line, const Origin& origin) {
  const u32 k = chunks.chunk * kPerChunk, index = (origin.span.k + k) / larger(kScaleBlock, 1);
  const i64 stride = origin.job.block_scales[chunks.of_b].strides[kColumnAxis];
  const u8* address = origin.starts.block_scales[2 * chunks.pair + line] + index * stride;
  return split(k < origin.span.length ? load_code(address, 1) : 0, kFormatScale);
}

// With few rows, a span is multiplied sooner than the next can come from memory.
INLINE void prefetch_ahead(const ChunkPair& chunks, const Origin& origin) {
  if (!kFewRows || !chunks.of_b || chunks.chunk % 8 || !origin.job.whole_chunks || origin.job.b_across) return;
  const u32 k = min(origin.span.k + chunks.chunk * kPerChunk + 4 * kDepth, origin.job.k - 1);
  EACH(line, 2) prefetch(origin.starts.codes[2 * chunks.pair + line] + k * kSize);
}
