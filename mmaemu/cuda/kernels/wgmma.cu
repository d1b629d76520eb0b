// `native` through Hopper's wgmma. Each group of four warps owns 64 x kShareN outputs, and its instructions run on
// while the next span is handed over.
#include "copier.cuh"
#include "warpgroup.cuh"

static_assert(kShareM == 16 && kProducers && kBuffers >= 3,
              "a panel is filled while instructions may read the last two");
static_assert(kHeaderBytes % 1024 == 0 && kPanelBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");

struct Wgmma : Native {
  INLINE static int group_row(int group = threadIdx.x / 128) { return group / (kTileN / kShareN) * 64; }
  INLINE static int group_column(int group = threadIdx.x / 128) { return group % (kTileN / kShareN) * kShareN; }
  INLINE static int row(int pair) {
    return group_row() + threadIdx.x % 128 / 32 * 16 + pair % 2 * 8 + threadIdx.x % 32 / 4;
  }
  INLINE static int column(int pair) { return group_column() + pair / 2 * 8 + threadIdx.x % 4 * 2; }

  INLINE static u64 operand(u32 units, int at) {
    return descriptor(units + Panel::unswizzled(0, 2 * at), 1, Panel::unswizzled(8, 0), kSwizzle128);
  }

  template <class> using Feed = Copier;
  static constexpr bool kRunsOn = true, kClearsItself = true;
  const int group = warp_index() / 4;
  bool adds = true;  // or else the next instruction starts from +0

  INLINE void multiply(Panel& panel, int length) {
    // The Copier's copies are ordinary writes, only now known to have arrived, so PTX requires this fence. It is left
    // out for a half-empty instruction, where it costs 6% on an H100. The bits are the same there without it.
    if (kSpread == 1) publish_to_wgmma();
    const u32 a = units_of(&panel) + Panel::unswizzled(group_row(group), 0);
    const u32 b = units_of(&panel) + Panel::unswizzled(kTileM + group_column(group), 0);
    if (length > kDepth - kPerInstruction) {
      wgmma_begin();
      EACH(at, kInstructionsPerSpan) instruction(acc, operand(a, at), operand(b, at), adds || at);
      wgmma_commit();
    } else {
#pragma unroll 1
      for (int at = 0; at * kPerInstruction < length; ++at) {
        wgmma_begin();
        instruction(acc, operand(a, at), operand(b, at), adds || at);
        wgmma_commit();
      }
    }
    adds = true;
    wgmma_wait<1>();
  }

  INLINE void begin_chain() { pin_all(acc, kPairs * kWordsPerPair); }

  INLINE void settle() {
    wgmma_wait();
    pin_all(acc, kPairs * kWordsPerPair);
    adds = false;
  }
};

MATMUL_KERNEL(Wgmma)
