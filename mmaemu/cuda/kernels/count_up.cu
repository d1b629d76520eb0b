// Writes consecutive codes of `size` bytes, from `first` on.
#include "elements.cuh"
#include "generated/CountUpArguments.h"

OPERATION_KERNEL(count_up, CountUpArguments) {
  const Element<> element(arguments.extent);
  if (!element.exists) return;
  store_code(element.in(arguments.out), arguments.size, arguments.first + element.flat);
}
