// Copies codes of `size` bytes, bit for bit.
#include "elements.cuh"
#include "generated/CopyCodesArguments.h"

OPERATION_KERNEL(copy_codes, CopyCodesArguments) {
  const Element<> element(arguments.extent);
  if (!element.exists) return;
  store_code(element.in(arguments.out), arguments.size, load_code(element.in(arguments.x), arguments.size));
}
