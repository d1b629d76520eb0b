// From each part's last chain and softmax to the result's codes. A warp takes one row.
#include "generated/FinishArguments.h"
#include "softmax.cuh"

OPERATION_KERNEL(attention_finish, FinishArguments) {
  struct Part {
    float shrink, reciprocal, weight;  // the weight is first a logarithm
  };
  static_assert(sizeof(Part) == kPartBytes, "attention.py must reserve the room");
  const Element<0, 32> element(arguments.extent);
  if (!element.exists) return;
  const KeyWalk& walk = arguments.walk;
  Part* const parts = (Part*)shared_memory() + threadIdx.x / 32 * kMostParts;
  // A part that the row never visits would get weight zero.
  const int lane = threadIdx.x % 32, count = (visited(walk, element.along[4]) - 1) / walk.share + 1;

  float top = -infinity();
  for (int part = lane; part < count; part += 32) {
    const Row* const row = (const Row*)element.in(arguments.states) + part * arguments.rows_a_part * kLanes;
    const float total = kSumsByWarps ? row->sum : formula::across_lanes(row[0].sum, row[1].sum, row[2].sum, row[3].sum);
    parts[part] = {row->shrink, formula::reciprocal(total), formula::part_logarithm(row->top, total, walk.scale)};
    top = fmaxf(top, parts[part].weight);
  }
  __syncwarp();
  const bool is_split = walk.keys > walk.share;
  if (is_split) {
    EACH(level, 5) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << level));
    float sum = 0;
    for (int part = lane % arguments.combiners; part < count; part += arguments.combiners)
      sum = __fadd_rn(sum, formula::part_weight(parts[part].weight, top));
    for (int half = arguments.combiners / 2; half; half /= 2) sum = __fadd_rn(sum, __shfl_xor_sync(~0u, sum, half));
    const float whole = formula::whole_logarithm(sum, top);
    __syncwarp();
    for (int part = lane; part < count; part += 32)
      parts[part].weight = formula::part_weight(parts[part].weight, whole);
    __syncwarp();
  }

  const float* const chains = (const float*)element.in(arguments.chains);
  const float* const earlier = (const float*)element.in(arguments.starts);
  for (int column = lane; column < walk.value_dim; column += 32) {
    float out = 0;
    for (int part = 0; part < count; ++part) {
      const i64 at = (i64)part * arguments.rows_a_part * arguments.pitch + column;
      const float y =
          formula::result(kRestarts ? earlier[at] : 0, parts[part].shrink, chains[at], parts[part].reciprocal);
      out = is_split ? __fmaf_rn(parts[part].weight, y, out) : y;
    }
    ((u16*)element.in(arguments.out))[column] = narrowed(out, 0);
  }
}
