// Compares `formula` with `native`, the card's own function, on every float32. Each thread block reports for its share.
#include "generated/SweepArguments.h"
#include "generated/config.h"

extern "C" __global__ void sweep(const __grid_constant__ SweepArguments arguments) {
  u32* report = (u32*)arguments.reports + 4 * blockIdx.x;  // a count, then an input with its two results
  if (threadIdx.x < 4) report[threadIdx.x] = 0;
  __syncthreads();
  for (u32 at = threadIdx.x; at < arguments.share; at += blockDim.x) {
    const u32 x = blockIdx.x * arguments.share + at;
    const u32 want = __float_as_uint(native(__uint_as_float(x))), got = formula(x);
    if (got != want && atomicAdd(report, 1) == 0) report[1] = x, report[2] = got, report[3] = want;
  }
}
