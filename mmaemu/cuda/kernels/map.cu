// One formula for each element.
#include "elements.cuh"
#include "generated/MapArguments.h"
#include "generated/config.h"

OPERATION_KERNEL(map, MapArguments) {
  const Element<> element(arguments.extent);
  if (element.exists) *(Result*)element.in(arguments.out) = formula(INPUTS);
}
