// `tensor` on Hopper: the method of tensor.cu, with four copies, through wgmma. That reads its operands from shared
// memory, which leaves the registers' bandwidth to the scalar work.
#include "anchor.cuh"
#include "steady_feed.cuh"
#include "warpgroup.cuh"

static_assert(kShareM == 16 && kShareN == kTileN, "a group of four warps owns 64 whole rows");

// For each line, kEntries entries of 16 bytes per chunk of K. Within 16 lines the even ones come first, which gives the
// outputs the layout that Anchored describes. The padding keeps stores clear of each other's banks.
template <int kEntries> struct LineEntries {
  static constexpr int kChunkStride = kEntries * kLines + larger(8 / kChunks, 1);
  uint4 entries[kChunks][kChunkStride];

  INLINE uint4& at(int chunk, int entry, int pair, int line) {
    return entries[chunk][entry * kLines + pair / 8 * 16 + line * 8 + pair % 8];
  }
  INLINE static u64 operand(u32 first, int chunk, int entry, int along_k) {
    return descriptor(first + chunk * kChunkStride + entry * kLines, along_k, 8, kNoSwizzle);
  }
};

struct TensorWgmma : Anchored<Copies<2>::kScaleBits> {
  static constexpr int kOutputs = 2 * kPairs, kSums = kHasE5M2 ? kChunksPerBlock : 1;
  static constexpr bool kKeepsAnchors = (2 + kSums) * kOutputs <= 192;  // if there are registers for them
  static constexpr bool kRunsOn = true;
  template <class Method> using Feed = Either<Loader::kFetchesFirst, SteadyFeed<Method>, ThroughRegisters<Method>>;

  // An entry holds four values twice. An instruction reads it as both halves of its K, which makes four copies.
  using Values = LineEntries<4>;
  using Powers = LineEntries<2>;
  struct Panel {
    Values values;
    Powers powers;
  };

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin&) {
    on_side(chunks, [&](bool of_b, Format format) {
      EACH(line, 2)
        EACH(entry, 2) {
          u32 halves[4], powers[4];
          EACH(at, 4) {
            halves[at] = widen(word_of(chunks.codes[line], 2 * entry + at / 2), at % 2, format);
            powers[at] = powers_of(halves[at], format);
            halves[at] = Copies<2>::scaled(halves[at], of_b);
          }
          panel.powers.at(chunks.chunk, entry, chunks.pair, line) = {powers[0], powers[1], powers[2], powers[3]};
          EACH(word, 2) {
            const u32 x = halves[2 * word], y = halves[2 * word + 1];
            panel.values.at(chunks.chunk, 2 * entry + word, chunks.pair, line) = {x, y, x, y};
          }
        }
    });
  }

  // A block's products are issued in one batch with the next block's powers. Each batch is straight code from its
  // first instruction to its wait: across a branch, the compiler would add waits of its own.
  const Turns turns;
  u32 waiting;  // where the values lie whose anchors are set, or 0
  float anchors[kOutputs];
  // Where one instruction makes a sum whose upper half alone is used, the compiler would split it before the wait, and
  // then wait for every instruction by itself. It does not if it thinks that the instruction may read the sum.
  static constexpr bool kReadsUpperHalves = !kHasE5M2 && kChunksPerBlock == 1;
  const bool never = warp_index() > 32;

  INLINE void begin_chain() { waiting = 0; }

  INLINE void multiply(Panel& panel, int length) {
    const u32 values = units_of(&panel), powers = values + sizeof(Values) / 16;
    each_block(length, [&](int chunk) {
      float sums[kSums][kOutputs];
      const auto issue_powers = [&] {
        EACH(at, kChunksPerBlock) {
          const u64 a = Powers::operand(powers + 64 * turns.group, chunk + at, 0, kLines);
          const u64 b = Powers::operand(powers + kTileM, chunk + at, 0, kLines);
          add_bf16(sums[at % kSums], a, b, at >= kSums || (kReadsUpperHalves && never));
        }
      };
      if (chunk || waiting) {
        batch([&] { issue_products(), issue_powers(); });
        end_block();
      } else {
        batch(issue_powers);
      }
      pin_all(sums[0], kSums * kOutputs);
      EACH(output, kOutputs) {
        float& c = outputs()[output];
        const float top = block_top(sums[0][output], sums[kSums - 1][output]);
        if (kKeepsAnchors) c = __fmaf_rz(anchors[output] = anchor_for(c, top), kLift, c);
        else c = __fmaf_rz(binade_of(at_least(c, top)), 1.5f / kAnchorFactor * kLift, c);  // an Inf may stay one
      }
      waiting = values + chunk * Values::kChunkStride;
    });
  }

  INLINE void end_chain() {
    batch([&] { issue_products(); });
    end_block();
  }

  INLINE void end_block() { kKeepsAnchors ? drop_anchors(anchors) : read_back_anchors(); }

  template <class Issue> INLINE void batch(Issue issue) {
    pin_all(outputs(), kOutputs);
    turns.take();
    wgmma_begin();
    issue();
    wgmma_commit();
    turns.pass();
    wgmma_wait();
    pin_all(outputs(), kOutputs);
  }

  INLINE void issue_products() {
    EACH(at, kChunksPerBlock)
      EACH(entry, 4) {
        const u64 a = Values::operand(waiting + 64 * turns.group, at, entry, 0);
        add_fp16(outputs(), a, Values::operand(waiting + kTileM, at, entry, 0));
      }
  }
};

MATMUL_KERNEL(TensorWgmma)
