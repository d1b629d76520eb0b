// Sets `found` if, in any group of neighbours along the last axis, over `most` magnitudes lie above `limit`.
#include "elements.cuh"
#include "generated/TooManyArguments.h"

OPERATION_KERNEL(too_many, TooManyArguments) {
  const Element<> element(arguments.extent);
  if (!element.exists) return;
  const u8* first = element.in(arguments.x);
  const int count = min(arguments.group, arguments.length - (int)(u64)element.in(arguments.start));
  int above = 0;
  for (int index = 0; index < count; ++index)
    above += (load_code(first + index * arguments.step, arguments.size) & arguments.magnitude) > arguments.limit;
  if (above > arguments.most) *arguments.found = 1;
}
