// Where x and y hold different codes of `size` bytes: tally[0] counts them, and tally[1] keeps the first index.
#include "elements.cuh"
#include "generated/CompareArguments.h"

OPERATION_KERNEL(compare, CompareArguments) {
  const Element<> element(arguments.extent);
  if (!element.exists) return;
  if (load_code(element.in(arguments.x), arguments.size) == load_code(element.in(arguments.y), arguments.size)) return;
  atomicAdd((u32*)arguments.tally, 1);
  atomicMin((u32*)arguments.tally + 1, element.flat);
}
