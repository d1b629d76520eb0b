// The step between two matmuls: a tile's products become weights, and each row's output is made ready to go on.
#include "generated/WeighArguments.h"
#include "softmax.cuh"

OPERATION_KERNEL(attention_weigh, WeighArguments) {
  // A thread past the end takes some row's place in the shuffles, and stores nothing.
  const Element<0, kLanes> element(arguments.extent);
  const KeyWalk& walk = arguments.walk;
  const int query = element.along[4], key = arguments.key + element.along[2] * walk.share;
  const int step = tiles_before(walk, query, key), seen = min(walk.seen + query - key, arguments.count);
  Row* const state = (Row*)element.in(arguments.states) + lane_in_row();
  Row row = step ? *state : Row();
  const float last_shrink = row.shrink;

  float2 pairs[kOwnKeys / 2];
  const float2* const products = (const float2*)element.in(arguments.products) + lane_in_row();
  EACH(pair, kOwnKeys / 2) pairs[pair] = products[pair * kLanes];
  const auto x = [&](int own) -> float& { return own % 2 ? pairs[own / 2].y : pairs[own / 2].x; };
  row.weigh(walk, x, {element.in(arguments.mask), arguments.mask_stride}, element.exists ? seen : 0, step);
  if (!element.exists) return;
  *state = row;
  u32* const weights = (u32*)element.in(arguments.weights) + lane_in_row();
  EACH(pair, kOwnKeys / 2) weights[pair * kLanes] = narrowed(pairs[pair].x, pairs[pair].y);

  // `starts` is the next chain's c or, if chains restart, the output of all earlier tiles.
  const float4* __restrict__ const chains = (const float4*)element.in(arguments.chains);
  float4* __restrict__ const starts = (float4*)element.in(arguments.starts);
  const auto next = [&](float earlier, float chain) {
    return kRestarts ? formula::joined(earlier, last_shrink, chain) : shrunk(chain, row.shrink);
  };
#pragma unroll 4
  for (int at = lane_in_row(); at * 4 < walk.value_dim; at += kLanes) {
    const float4 chain = step ? chains[at] : float4{}, earlier = kRestarts && step ? starts[at] : float4{};
    starts[at] = {next(earlier.x, chain.x), next(earlier.y, chain.y), next(earlier.z, chain.z),
                  next(earlier.w, chain.w)};
  }
}
