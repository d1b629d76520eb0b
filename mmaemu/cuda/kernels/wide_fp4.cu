// `wide` for Blackwell's grouped FP4. A scaled value has 6 bits and a group's sum under 20, so any bf16 tensor core
// gives that sum exactly. The groups and c are then added as doubles.cuh describes.
#include "doubles.cuh"

static_assert(kGroup == kPerChunk && kInnerBlock == 4, "a group is a chunk, and a line's four are read at once");
static_assert(kDown % 2 == 0, "an instruction takes two rows");
// A group is below 2^11 times the power of its scales' exponents.
static_assert(kAlignedBits <= 36, "the sum must fit the anchor, and a nudge stay below the grid");

// With scales between these, groups are far from float32's subnormals, and too small to move a sum of 2^127.
// Of any other scale, only the nearest of these goes into the values. E4M3 has no other.
constexpr int kLowestUsualScale = -50, kHighestUsualScale = 40;
constexpr bool kMayBeUnusual = kFormatScale.exponent_bits == 8;
INLINE int usual_part(int exponent) { return min(max(exponent, kLowestUsualScale), kHighestUsualScale); }

// One line's part of a group. Those of a and b add up to a top, whose unused low half marks the values that are not 0.
struct Group {
  u32 word;

  INLINE static Group of(int exponent, u32 not_zero, bool of_b) {
    return {high_word(exponent) + (of_b ? -high_word(0) : kOneAndAHalf) + not_zero};
  }

  INLINE int rest_of_scale(bool of_b) const {
    const int exponent = ((int)word >> 20) - (of_b ? 0 : 1023);
    return exponent - usual_part(exponent);
  }

  // A group whose products are all zero does not count. Left to itself, the compiler would spend more on this.
  INLINE void raise(int& top, Group other) const {
    asm("{ .reg .pred counts; .reg .b32 both; lop3.b32 both, %1, %2, 0xffff, 0x80; setp.ne.u32 counts, both, 0;"
        "add.s32 both, %1, %2; @counts max.s32 %0, %0, both; }"
        : "+r"(top)
        : "r"(word), "r"(other.word));
  }
};

INLINE u32 bf16s_times(u32 both, u32 factor) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(both) : "r"(factor * 0x10001), "r"(0));
  return both;
}

struct WideFp4 : SumsInDoubles {
  struct alignas(16) Groups {
    Group of[kInnerBlock];
  };
  struct Panel {
    uint4 fragments[kChunks][4 * kLinePairs + 1];
    Groups groups[kChunks / kInnerBlock][2][kLinePairs + 1];
    Notes unusual;
  };

  INLINE static void set_up(Panel& panel) { panel.unusual.clear_rows(); }

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin& origin) {
    prefetch_ahead(chunks, origin);
    u32 values[2][4][2];
    bool unusual = false;
    EACH(line, 2) {
      const Fields scale = scale_of(chunks, line, origin);
      const float factor = scale.significand * float_power(usual_part(scale.exponent) - kFormatScale.fraction_bits);
      u32 not_zero = 0;
      EACH(word, 4) {
        const u32 codes = word_of(chunks.codes[line], word) & 0x0f0f0f0f;
        not_zero += ((codes & 0x07070707) + 0x07070707 & 0x08080808) << word;
        EACH(half, 2) {  // a code's fields, moved to those of a bf16, are its value times 2^-126
          const u32 tiny = __byte_perm(codes, 0, half ? 0x4342 : 0x4140) * 0x1040 & 0x81c081c0;
          values[line][word][half] =
              bf16s_times(bf16s_times(tiny, 0x7e80), scale.is_nan ? 0x7fff : bits_of(factor) >> 16);
        }
      }
      not_zero = scale.significand ? (not_zero >> 3 | not_zero >> 15) & 0xffff : 0;
      panel.groups[chunks.chunk / kInnerBlock][line][chunks.pair].of[chunks.chunk % kInnerBlock] =
          Group::of(scale.exponent, not_zero, chunks.of_b);
      unusual |= not_zero && scale.exponent != usual_part(scale.exponent);
    }
    EACH(word, 4) {
      const u32 *upper = values[0][word], *lower = values[1][word];
      panel.fragments[chunks.chunk][4 * chunks.pair + word] =
          chunks.of_b ? uint4{upper[0], upper[1], lower[0], lower[1]} : uint4{upper[0], lower[0], upper[1], lower[1]};
    }
    if (kMayBeUnusual) panel.unusual.of[chunks.pair][chunks.chunk] = unusual;
  }

  template <bool kCareful>
  INLINE static void add_groups(RunningSum& sum, const float (&terms)[kInnerBlock], Groups a, Groups b) {
    int top = max(sum.top(), kLowestTop);
    u32 negatives = sum.is_negative();
    EACH(group, kInnerBlock) {
      a.of[group].raise(top, b.of[group]);
      negatives += bits_of(terms[group]) >> 31;  // a tensor core never returns -0
    }
    if (kCareful) sum.prepare_carefully(top);
    sum.open(top, negatives);
    EACH(group, kInnerBlock) {
      const int rest = a.of[group].rest_of_scale(false) + b.of[group].rest_of_scale(true);
      const double nudged_power = kCareful ? __hiloint2double(high_word(rest), 1) : 1 + 0x1p-52;
      sum.value = __fma_rz(terms[group], nudged_power, sum.value);
    }
    sum.close(top);
    if (kCareful) sum.round_carefully();
    sum.cut();
  }

  template <bool kCareful> INLINE void add_blocks(const Panel& panel, int length) {
    // Where a panel's one block could be skipped, ptxas 12.9 and 13.0 lose some sums on their way into it.
    __builtin_assume(length > 0);
#pragma unroll 1
    for (int block = 0; block * kBlock < length; ++block) {
      const auto* fragments = panel.fragments + kInnerBlock * block;
      const auto& groups = panel.groups[block];
      EACH(j, kAcross)
        EACH(i, kDown / 2) {
          float terms[4][kInnerBlock];
          EACH(group, kInnerBlock) {
            float four[4] = {};
            const uint2 b = ((const uint2*)&fragments[group][4 * fed_pair(j) + lane_t()])[lane_g() % 2];
            mma_bf16(four, fragments[group][4 * pair_of_row(2 * i) + lane_t()], b.x, b.y);
            EACH(output, 4) terms[output][group] = four[output];
          }
          EACH(side, 2)
            EACH(which, 2)
              add_groups<kCareful>(sums[2 * i + side][j][which], terms[2 * side + which],
                                   groups[side][pair_of_row(2 * i)], groups[which][pair_of_columns(j)]);
        }
    }
  }

  INLINE void multiply(const Panel& panel, int length) {
    const int2 unusual = kMayBeUnusual ? panel.unusual.largest() : int2{};
    kAlwaysCareful || unusual.x || unusual.y ? add_blocks<true>(panel, length) : add_blocks<false>(panel, length);
  }
};

MATMUL_KERNEL(WideFp4)
