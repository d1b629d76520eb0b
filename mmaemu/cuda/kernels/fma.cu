// `fma`: one IEEE FMA per product.
//
// Onto the anchor, an FMA that rounds down cuts a positive product as `align` does. A negative one is cut away from
// zero, unless it lies on the grid. So a is nudged up by a hair: too little to carry a product to the next grid point,
// but enough that none lies on one. Every negative product then comes out exactly one unit too low, which their count
// mends.
#include "anchor.cuh"

// A product has at most 8 significant bits and is below 2^(kAlignedBits + 2) units.
constexpr float kNudge = 1 + 0x1p-16f;
static_assert(kAlignedBits + 2 <= 16, "the nudge could move a product by a whole unit");

// One bit for each of a chunk's 16 codes, taken from their top bits, in an order that is the same for every chunk.
template <class Flag> INLINE u16 flags_of(uint4 codes, Flag flag) {
  u32 bits = 0;
  EACH(word, 4) bits |= (flag(word_of(codes, word)) & 0x80808080) >> (7 - word);
  return bits | bits >> 12;
}

struct Fma : Anchored<0> {
  using Flags = Either<kBlock == 32, u32, u16>;
  // A line of a holds its positive values' flags and then its negative ones', and a line of b the reverse.
  struct __align__(2 * sizeof(Flags)) Signs {
    Flags flags[2];
  };
  struct Panel {
    Powers powers;
    Entries<2, 0> values;  // float32: both lines at k, then both at k + 1
    Signs signs[kDepth / kBlock][kLines];
  };

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin&) {
    stage_powers(panel.powers, chunks, [&](bool of_b, int word, const u32(&halves)[2][2]) {
      const auto value = [&](u16 half) { return bits_of(of_b ? from_half(half) : from_half(half) * kNudge); };
      EACH(half, 2) {
        const u32 x = halves[0][half], y = halves[1][half];
        panel.values.at(chunks.chunk, 2 * word + half, chunks.pair) = {value(x), value(y), value(x >> 16),
                                                                       value(y >> 16)};
      }
    });
    EACH(line, 2) {
      Signs& signs = panel.signs[chunks.chunk / kChunksPerBlock][2 * chunks.pair + line];
      const u16 sign = flags_of(chunks.codes[line], [](u32 codes) { return codes; });
      const u16 nonzero = flags_of(chunks.codes[line], [](u32 codes) { return (codes & 0x7f7f7f7f) + 0x7f7f7f7f; });
      on_side(chunks, [&](bool of_b, Format) {
        ((u16*)&signs.flags[of_b])[chunks.chunk % kChunksPerBlock] = nonzero & ~sign;
        ((u16*)&signs.flags[!of_b])[chunks.chunk % kChunksPerBlock] = nonzero & sign;
      });
    }
  }

  INLINE static int negative_products(const Signs& a, const Signs& b) {
    if (kBlock == 16) return __popc(*(const u32*)&a & *(const u32*)&b);
    return __popc((a.flags[0] & b.flags[0]) | (a.flags[1] & b.flags[1]));
  }

  INLINE void multiply(Panel& panel, int length) {
    each_block(length, [&](int chunk) {
      const Signs* signs = panel.signs[chunk / kChunksPerBlock];
      each_anchor(panel.powers, chunk, [&](int i, int j, int output, float anchor) {
        const int pair = (i * kTilesAcross + j) * 4 + output % 4;
        const int count = negative_products(signs[row(pair)], signs[kTileM + column(pair) + output / 4]);
        // Read as a float, the count is in units of 2^-149. The last FMA rounds away the error of 1 / 1.5.
        // Only the anchor of Inf overflows when lifted, and toward zero it stays finite.
        const float lifted = __fmul_rz(anchor, kLift), share = as_float(count) * (0x1p126f / 1.5f);
        acc[i][j][output] = __fmaf_rn(fabsf(lifted), share, __fadd_rz(lifted, acc[i][j][output]));
      });
#pragma unroll 1
      for (int at = 0; at < kChunksPerBlock; ++at) add_products(panel, chunk + at);
      read_back_anchors();
    });
  }

  INLINE void add_products(Panel& panel, int chunk) {
    EACH(entry, 8) {
      uint4 a[kTilesDown], b[kTilesAcross][2];
      EACH(i, kTilesDown) a[i] = panel.values.at(chunk, entry, pairs_of_a(i) + lane_g());
      EACH(j, kTilesAcross)
        EACH(n, 2) b[j][n] = panel.values.at(chunk, entry, pairs_of_b(j) + 2 * lane_t() + n);
      EACH(k, 2)
        EACH(i, kTilesDown)
          EACH(j, kTilesAcross)
            EACH(output, 8) {
              const u32 x = word_of(a[i], 2 * k + output / 2 % 2), y = word_of(b[j][output % 2], 2 * k + output / 4);
              acc[i][j][output] = __fmaf_rd(as_float(x), as_float(y), acc[i][j][output]);
            }
    }
  }
};

MATMUL_KERNEL(Fma)
