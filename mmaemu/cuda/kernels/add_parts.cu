// Adds the parts' results as `Order.turns` says, and executes the ending.
#include "elements.cuh"
#include "epilogue.cuh"
#include "generated/AddPartsArguments.h"
#include "generated/config.h"

// The sums that wait to be added. Registers need constant indices, so they all move at each change of depth.
struct Stack {
  float top = 0, below[kDeepest - 1];

  INLINE void take(float part, int additions) {
    if (!additions) {
      EACH(up, kDeepest - 2) below[kDeepest - 2 - up] = below[kDeepest - 3 - up];
      below[0] = top, top = part;
      return;
    }
    top = __fadd_rn(top, part);
#pragma unroll 1
    while (--additions) {
      top = __fadd_rn(below[0], top);
      EACH(down, kDeepest - 2) below[down] = below[down + 1];
    }
  }
};

OPERATION_KERNEL(add_parts, AddPartsArguments) {
  const Element<> element(arguments.extent);
  if (!element.exists) return;
  const u8* first = element.in(arguments.parts);
  Stack stack = {};
  if (is_fp16(arguments.parts_format)) {
    stack.top = from_half(load_code(first, 2));
  } else {
    constexpr int kAtOnce = 4;  // loads in flight
#pragma unroll 1
    for (int done = 0; done < arguments.count; done += kAtOnce) {
      const Turn* turns = arguments.turns + done;
      float parts[kAtOnce];
      EACH(at, kAtOnce)
        if (done + at < arguments.count) parts[at] = *(const float*)(first + turns[at].part * arguments.part_stride);
      EACH(at, kAtOnce)
        if (done + at < arguments.count) stack.take(parts[at], turns[at].additions);
    }
  }
  Element<> scaled = element;
  scaled.along[kAxes - 2] >>= arguments.scale_row_shift, scaled.along[kAxes - 1] >>= arguments.scale_column_shift;
  const Ending& ending = arguments.ending;
  const Strip only = {0, 0, 1};
  float y[] = {stack.top};
  Epilogue{ending, {element.in(ending.bias)}, {element.in(ending.scale_result)}}.apply(
      y, only, (const float*)scaled.in(arguments.scale_a), (const float*)scaled.in(arguments.scale_b));
  Matrix{element.in(arguments.out)}.write(y, only, arguments.out_format);
}
