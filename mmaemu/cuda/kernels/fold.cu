// A row's elements, folded in the order that a table gives. kRowThreads threads share the row's accumulators.
#include "elements.cuh"
#include "generated/FoldArguments.h"
#include "generated/config.h"

OPERATION_KERNEL(fold, FoldArguments) {
  const Element<0, kRowThreads> element(arguments.extent);
  const int member = threadIdx.x % kRowThreads, accumulators = element.exists ? arguments.accumulators : 0;
  const Code* row = (const Code*)element.in(arguments.x0);
  const int* merges = (const int*)arguments.table;
  const i64 phase = (row - (const Code*)arguments.first_row) & (arguments.phases - 1);
  const int* picks = merges + 2 * arguments.merges + phase * arguments.steps * accumulators;
  State* states = (State*)element.in(arguments.states);

  for (int at = member; at < accumulators; at += kRowThreads) {
    State state = {};
    for (i64 step = 0; step < arguments.steps; ++step) {
      const int pick = picks[step * accumulators + at];
      if (pick >= 0) step_formula(PARTS(state), row[pick] INPUTS, PARTS(state));
    }
    states[at] = state;
  }
  for (int merge = 0; merge < arguments.merges; ++merge) {
    __syncthreads();
    const int start = merges[2 * merge], count = min(merges[2 * merge + 1], accumulators);
    for (int at = member; at < count; at += kRowThreads)
      merge_formula(PARTS(states[at]), PARTS(states[start + at]), PARTS(states[at]));
  }
  if (member || !element.exists) return;  // member 0 wrote states[0] last
  Result* out = (Result*)element.in(arguments.out);
  finish_formula(PARTS(states[0]) INPUTS RESULTS);
}
