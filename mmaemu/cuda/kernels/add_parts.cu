// Adds the parts' results as `Order.turns` says, and executes the ending.
#include "elements.cuh"
#include "epilogue.cuh"
#include "generated/AddPartsArguments.h"
#include "generated/config.h"

using Sums = float[kStripRows];

// The sums that wait to be added. Registers need constant indices, so they all move at each change of depth.
struct Stack {
  Sums top, below[kDeepest - 1];

  INLINE void take(const Sums& part, int additions) {
    if (!additions) {
      EACH(row, kStripRows) {
        EACH(up, kDeepest - 2) below[kDeepest - 2 - up][row] = below[kDeepest - 3 - up][row];
        below[0][row] = top[row], top[row] = part[row];
      }
      return;
    }
    EACH(row, kStripRows) top[row] = __fadd_rn(top[row], part[row]);
#pragma unroll 1
    while (--additions)
      EACH(row, kStripRows) {
        top[row] = __fadd_rn(below[0][row], top[row]);
        EACH(down, kDeepest - 2) below[down][row] = below[down + 1][row];
      }
  }
};

// A thread takes a strip of one column. `extent` counts the strips, not the rows.
OPERATION_KERNEL(add_parts, AddPartsArguments) {
  constexpr int kRowAxis = kAxes - 2, kColumnAxis = kAxes - 1, kLoadedAtOnce = 2;
  Element<> element(arguments.extent);
  if (!element.exists) return;
  const u32 first_row = element.along[kRowAxis] *= kStripRows;
  const Strip strip = {0, 0, arguments.rows - (int)first_row};
  const auto matrix = [&](const Strided& array) { return Matrix{element.in(array), array.strides[kRowAxis], 0}; };

  const Matrix first = matrix(arguments.parts);
  Stack stack = {};
  if (!is_fp32(arguments.parts_format)) {
    first.read(stack.top, strip, arguments.parts_format);
  } else {
#pragma unroll 1
    for (int done = 0; done < arguments.count; done += kLoadedAtOnce) {
      const Turn* turns = arguments.turns + done;
      Sums parts[kLoadedAtOnce];
      EACH(at, kLoadedAtOnce)
        if (done + at < arguments.count)
          Matrix{first.data + turns[at].part * arguments.part_stride, first.row_stride, 0}.read(parts[at], strip);
      EACH(at, kLoadedAtOnce)
        if (done + at < arguments.count) stack.take(parts[at], turns[at].additions);
    }
  }

  const Ending& ending = arguments.ending;
  if (ending.count) {
    float a[kStripRows] = {}, b = 0;
    if (arguments.reads_scales) {
      Element<> shared = element;
      shared.along[kRowAxis] = 0, shared.along[kColumnAxis] >>= arguments.scale_column_shift;
      const Matrix of_a = {shared.in(arguments.scale_a), arguments.scale_a.strides[kRowAxis], 0};
      EACH(row, kStripRows)
        if (row < strip.count) a[row] = __ldg((const float*)of_a.at((first_row + row) >> arguments.scale_row_shift, 0));
      b = __ldg((const float*)shared.in(arguments.scale_b));
    }
    const Epilogue epilogue{ending.bias_format, matrix(ending.bias), matrix(ending.scale_result)};
#pragma unroll 1
    for (int index = 0; index < ending.count; ++index) epilogue.apply(ending.rounds[index], stack.top, strip, a, &b);
  }
  matrix(arguments.out).write(stack.top, strip, arguments.out_format);
}
