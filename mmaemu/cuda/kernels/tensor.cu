// `tensor`: the host GPU's FP16 tensor cores do the cutting.
//
// An FP16 MMA cuts each product toward zero, 24 or 25 bits below its largest term. With the anchor as that term, this
// is the emulated unit's `align`. The MMA's result keeps only 23 bits, so each product is fed in 2 or 4 times: the sum
// is then a multiple of the last place, and nothing more is lost. This rests on undocumented behaviour, which the
// self-test checks on each device. tests/cuda/test_other_hosts.py runs this file on a model of each host's instruction.
#include "anchor.cuh"

struct Tensor : Anchored<Copies<kCopyBits>::kScaleBits> {
  struct Panel {
    Powers powers;
    Entries<4, 4> values;
  };

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin&) {
    stage_powers(panel.powers, chunks, [&](bool of_b, int word, const u32(&halves)[2][2]) {
      u32 values[2][2];
      EACH(line, 2)
        EACH(half, 2) values[line][half] = Copies<kCopyBits>::scaled(halves[line][half], of_b);
      panel.values.at(chunks.chunk, word, chunks.pair) = fragment(of_b, values[0], values[1]);
    });
  }

  INLINE void multiply(Panel& panel, int length) {
    each_block(length, [&](int chunk) {
      float anchors[kTilesDown][kTilesAcross][8];
      each_anchor(panel.powers, chunk, [&](int i, int j, int output, float anchor) {
        anchors[i][j][output] = anchor;
        acc[i][j][output] = __fmaf_rz(anchor, kLift, acc[i][j][output]);
      });
      add_products(panel, chunk);
      drop_anchors(anchors[0][0]);
    });
  }

  // The copies cost nothing to make: neighbouring lanes load the same entry. With two copies, both then fall in the
  // same block of 8 of the host's instruction.
  INLINE void add_products(Panel& panel, int chunk) {
    constexpr int kEntriesPerMma = 4 >> kCopyBits;
    EACH(at, kChunksPerBlock)
      EACH(pass, 4 / kEntriesPerMma) {
        const int entry = pass * kEntriesPerMma + (lane_t() >> kCopyBits);
        uint4 a[kTilesDown];
        EACH(i, kTilesDown) a[i] = panel.values.at(chunk + at, entry, pairs_of_a(i) + lane_g());
        EACH(j, kTilesAcross) {
          const uint4 b = panel.values.at(chunk + at, entry, pairs_of_b(j) + lane_g());
          EACH(i, kTilesDown) {
            mma_fp16(acc[i][j], a[i], b.x, b.y);
            mma_fp16(acc[i][j] + 4, a[i], b.z, b.w);
          }
        }
      }
  }
};

MATMUL_KERNEL(Tensor)
