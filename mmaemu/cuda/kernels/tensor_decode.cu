// `tensor` for up to 16 rows. Each value of b is then used once, so it stays a code until it reaches a worker's
// registers. The time goes to the chain of blocks along K, which two sums make half as long.
//
// tensor.cu feeds each product in 2 or 4 times, so that an MMA's result loses nothing. Here half of those copies are
// added to the anchor, and half to its negative. A result can then lose one bit. But results are cut toward zero, so
// one is rounded down and the other up, and together they are exact.
#include "anchor.cuh"
#include "steady_feed.cuh"

static_assert((kTileM == 8 || kTileM == 16) && kShareM == kTileM && kShareN % 8 == 0,
              "a warp owns all rows, and its columns in eights");

// In each eight, lane (g, t) holds columns 2t and 2t + 1 of row g, and of row g + 8 if the tile has that. If not, the
// MMA's lower half gets the same rows again, and so one MMA serves both sums.
struct TensorDecode : StandsInForC {
  using AllCopies = Copies<kCopyBits>;
  static constexpr int kEights = kShareN / 8, kOutputs = kTileM / 4, kScaleBits = AllCopies::kScaleBits;
  static constexpr bool kFedTwice = kCopyBits > 1;  // to each sum
  // A span takes less time than a load from memory.
  template <class Method> using Feed = SteadyFeed<Method, 4 * kDepth>;
  float acc[kEights][kOutputs];

  // Half of a chunk is the lower or the upper two codes of each of its words. The padding keeps loads and stores clear
  // of each other's banks.
  struct Panel {
    uint4 powers[kChunks][2 * kTileM + 1], values[kChunks][2 * kTileM + 1];  // of a: lower halves, then upper ones
    uint4 codes[kTileN][kChunks + 1];                                        // of b
  };

  INLINE static int first_column() { return threadIdx.x / 32 * kShareN; }
  INLINE static int row(int pair) { return lane_g() + 2 * pair % kOutputs * 4; }
  INLINE static int column(int pair) { return first_column() + 2 * pair / kOutputs * 8 + 2 * lane_t(); }

  INLINE float2 get(int pair) const {
    const float* both = acc[0] + 2 * pair;
    return {renormalize(both[0] * float_power(-kScaleBits)), renormalize(both[1] * float_power(-kScaleBits))};
  }

  INLINE void set(int pair, float2 value) {
    float* both = acc[0] + 2 * pair;
    both[0] = value.x * float_power(kScaleBits), both[1] = value.y * float_power(kScaleBits);
  }

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin&) {
    if (chunks.of_b) {
      EACH(line, 2) panel.codes[2 * chunks.pair + line - kTileM][chunks.chunk] = chunks.codes[line];
      return;
    }
    EACH(line, 2)
      EACH(half, 2) {
        u32 values[4], powers[4];
        EACH(word, 4) {
          const u32 halves = widen(word_of(chunks.codes[line], word), half, kFormatA);
          powers[word] = powers_of(halves, kFormatA), values[word] = AllCopies::scaled(halves, false);
        }
        const int entry = half * kTileM + 2 * chunks.pair + line;
        panel.powers[chunks.chunk][entry] = {powers[0], powers[1], powers[2], powers[3]};
        panel.values[chunks.chunk][entry] = {values[0], values[1], values[2], values[3]};
      }
  }

  // An MMA's first operand, made of two halves of a chunk or of one half twice.
  INLINE static uint4 operand(const uint4* chunk, int first_half, int second_half) {
    return load_matrices(chunk + (threadIdx.x % 32 < 16 ? first_half : second_half) * kTileM + threadIdx.x % kTileM);
  }

  // What a block needs, none of which depends on the running sums.
  struct Block {
    float tops[kEights][kOutputs];
    uint4 a[kChunksPerBlock][1 + kFedTwice];
    u32 b[kEights][kChunksPerBlock][2];
  };

  INLINE static Block prepare(Panel& panel, int first) {
    Block block;
    float powers[kEights][2][4] = {};
    EACH(at, kChunksPerBlock) {
      const uint4 a = operand(panel.powers[first + at], 0, 1);
      EACH(pass, 1 + kFedTwice) block.a[at][pass] = operand(panel.values[first + at], pass, kFedTwice ? pass : 1);
      EACH(eight, kEights) {
        u32* b = block.b[eight][at];
        const u32 codes = ((u32*)&panel.codes[first_column() + 8 * eight + lane_g()][first + at])[lane_t()];
        EACH(half, 2) b[half] = widen(codes, half, kFormatB);
        mma_bf16(powers[eight][kHasE5M2 ? at : 0], a, powers_of(b[0], kFormatB), powers_of(b[1], kFormatB));
      }
    }
    EACH(eight, kEights)
      EACH(output, kOutputs)
        block.tops[eight][output] = top_of(powers[eight][0][output], powers[eight][1][output], kScaleBits);
    return block;
  }

  INLINE void add(const Block& block) {
    EACH(eight, kEights) {
      float sums[2 * kOutputs];  // those from the anchors, then those from their negatives
      EACH(output, kOutputs) {
        const float c = acc[eight][output], anchor = anchor_for(c, block.tops[eight][output]);
        sums[output] = __fmaf_rz(anchor, kLift, c);
        sums[kOutputs + output] = __fmul_rz(anchor, -kLift);  // toward zero, it stays finite beside an Inf
      }
      EACH(at, kChunksPerBlock)
        EACH(pass, 1 + kFedTwice) {
          const u32* b = block.b[eight][at];
          const u32 second = kFedTwice ? copy_of(b[pass]) : b[1];
          EACH(which, kOutputs / 2) mma_fp16(sums + 4 * which, block.a[at][pass], b[pass], second);
        }
      EACH(output, kOutputs) acc[eight][output] = __fadd_rn(sums[output], sums[kOutputs + output]);
    }
  }

  // Each block is prepared while the one before it is added, which fills the waits of the chain. Workers that have
  // producers keep that up from span to span. An empty block changes nothing, so one can start a chain.
  Block waiting;

  INLINE void begin_chain() {
    waiting = {};
    EACH(eight, kEights)
      EACH(output, kOutputs) waiting.tops[eight][output] = top_of(0, 0, kScaleBits);
  }

  INLINE void multiply(Panel& panel, int) {
    EACH(block, kDepth / kBlock) {
      const Block next = prepare(panel, block * kChunksPerBlock);
      if (block || kProducers) add(waiting);
      waiting = next;
    }
    if (!kProducers) end_chain();
  }

  INLINE void end_chain() { add(waiting); }

  // Times 1. The compiler would make a plain copy again for each MMA that reads it.
  INLINE static u32 copy_of(u32 halves) { return halves_times(halves, 0x3c003c00); }
};

MATMUL_KERNEL(TensorDecode)
