// `wide`: any Aligned step, on the FP64 tensor cores. doubles.cuh has the argument.
//
// A warp first tries a panel the quick way, which leaves out overflow and subnormals and may only estimate the tops.
// From where that fails, it takes the slow way, which is right for any data.
#include "wide_block.cuh"

// The slow walk takes kStride values of K at a time, so that each block's place in them is a constant.
constexpr int kStride = smaller(16 / common_factor(kBlock, 16) * kBlock, kDepth);
static_assert(kDepth % kStride == 0, "a panel must hold whole strides");

// A warp with few outputs mostly waits for its own chain of blocks.
constexpr bool kIsSmall = kDown * kAcross <= 2;
// Finding a top takes an instruction for every two products, which only long blocks make dearer than estimating it.
constexpr bool kEstimates = !kIsSmall && kSlice == 16;
constexpr bool kHasQuickWay = kBlock == kSlice || kSlice == 16;

// A float64 instruction waits for any other warp's tensor-core one. So groups of workers take turns at the integer part
// of a block, and one's then overlaps the other's float64 part.
struct NoTurns {
  INLINE void take() const {}
  INLINE void pass() const {}
};

struct Wide : SumsInDoubles {
  using Panel = WidePanel;
  using Ready = Block<kAcross>::Ready;
  Either<(kProducers && kThreads > 128), Turns, NoTurns> turns;

  INLINE static void set_up(Panel& panel) { panel.peaks.clear_rows(); }

  INLINE static void stage(Panel& panel, const ChunkPair& chunks, const Origin& origin) {
    prefetch_ahead(chunks, origin);
    on_side(chunks, [&](bool of_b, Format format) { stage_side(panel, chunks, origin, of_b, format); });
  }

  template <bool kCareful, int kWidth> INLINE void add(Block<kWidth> block, typename Block<kWidth>::Ready& ready) {
    EACH_OUTPUT(i, j, which) {
      RunningSum& sum = sums[i][j][which];
      if (kCareful) sum.prepare_carefully((int&)ready.tops[i][j][which]);
      sum.open(ready.tops[i][j][which], ready.negatives[i][j][which]);
    }
    block.template each<kSlice>([&](int number) {
      const auto slice = kIsSmall && number == block.from / kSlice ? ready.first : block.slice(number);
      EACH(j, kWidth)
        EACH(i, kRowPairs) {
          RunningSum spare[2] = {}, *upper = sums[2 * i][j], *lower = kDown > 1 ? sums[(2 * i + 1) % kDown][j] : spare;
          mma_fp64<kPerLane>(upper[0].value, upper[1].value, lower[0].value, lower[1].value, slice.a[i], slice.b[j]);
        }
    });
    EACH_OUTPUT(i, j, which) {
      RunningSum& sum = sums[i][j][which];
      sum.close(ready.tops[i][j][which]);
      if (kCareful) sum.round_carefully();
      sum.cut();
    }
  }

  // Let the sums join the products. Returns the lowest top.
  template <bool kEstimated, int kWidth> INLINE int join_sums(typename Block<kWidth>::Ready& ready) const {
    int lowest = 0x7fffffff;
    EACH_OUTPUT(i, j, which) {
      u32& top = ready.tops[i][j][which];
      top = kEstimated ? sums[i][j][which].top_with(top) : sums[i][j][which].top_with_halves(top);
      if (kEstimated && kLowestTop > Window::kLowest) top = max(top, kLowestTop);
      lowest = min(lowest, (int)top);
      settle_here(ready.negatives[i][j][which] += sums[i][j][which].is_negative());
    }
    return lowest;
  }

  INLINE static Ready prepare(const Panel& panel, int from, const Window& window) {
    const Block<kAcross> block{panel, 0, from};
    Ready ready;
    if constexpr (kEstimates) block.estimate_tops(ready.tops, window);
    else block.find_tops(ready.tops);
    block.count_negatives(ready.negatives);
    if (kIsSmall) ready.first = block.slice(from / kSlice);
    return ready;
  }

  // The quick way, checked before each block. Returns how many values of K it has added.
  INLINE int add_in_turns(const Panel& panel, int length) {
    const Window window(panel.peaks.largest());
    const int trusted = !window.holds ? 0x7fffffff : kEstimates ? window.lowest_trusted : Window::kLowest;
    EACH(index, kDepth / kBlock) {
      const int from = index * kBlock;
      if (index && from >= length) break;
      turns.take();
      Ready ready = prepare(panel, from, window);
      const int lowest = join_sums<kEstimates, kAcross>(ready);
      turns.pass();
      if (__any_sync(~0u, lowest < trusted)) {
        for (int k = from + kBlock; k < length; k += kBlock) turns.take(), turns.pass();
        return from;
      }
      add<kAlwaysCareful>(Block<kAcross>{panel, 0, from}, ready);
    }
    return length;
  }

  // The same for few outputs. Each block is prepared a step ahead, and the one check comes last, to stay off the chain.
  // Blocks of padding change no sum that needs no care.
  INLINE int add_on_trust(const Panel& panel, int length) {
    const SumsInDoubles before = *this;
    const Window window(panel.peaks.largest());
    int lowest = 0x7fffffff;
    Ready next = prepare(panel, 0, window);
    EACH(index, kDepth / kBlock) {
      const int from = index * kBlock;
      if (index && (kAlwaysCareful || from % 32 == 0) && from >= length) break;
      Ready ready = next;
      if (from + kBlock < kDepth) next = prepare(panel, from + kBlock, window);
      lowest = min(lowest, join_sums<kEstimates, kAcross>(ready));
      settle_here((u32&)lowest);
      add<kAlwaysCareful>(Block<kAcross>{panel, 0, from}, ready);
    }
    const bool exists = !kFewRows || panel.peaks.of[pair_of_row(0)][0];
    if (window.holds && !__any_sync(~0u, exists && lowest < Window::kLowest)) return length;
    (SumsInDoubles&)* this = before;
    return 0;
  }

  // The slow way, on the first pair of columns in `sums`, which is the thread's pair `across`.
  INLINE void add_slowly(const Panel& panel, int done, int length, int across) {
#pragma unroll 1
    for (int base = 0; 16 * base < length; base += ceil_div(kStride, 16))
      EACH(index, kStride / kBlock) {
        const Block<1> block{panel, base, index * kBlock, across};
        if (16 * base + block.from < done || 16 * base + block.from >= length) continue;
        Block<1>::Ready ready;
        block.find_tops(ready.tops), block.count_negatives(ready.negatives);
        join_sums<false, 1>(ready);
        if (kIsSmall) ready.first = block.slice(block.from / kSlice);
        add<true>(block, ready);
      }
  }

  INLINE void multiply(const Panel& panel, int length) {
    int done = 0;
    if constexpr (kHasQuickWay) done = kIsSmall ? add_on_trust(panel, length) : add_in_turns(panel, length);
    if (done >= length) return;
#pragma unroll 1
    for (int across = 0; across < kAcross; ++across) add_slowly(panel, done, length, across), rotate_columns();
  }
};

MATMUL_KERNEL(Wide)
