// The one argument of every matmul kernel, whose fields job.py lists, and the constants that source.py writes for it.
#pragma once
#include "epilogue.cuh"
#include "generated/Job.h"

enum Step { kAligned, kLateAdd, kGrouped, kExact, kPairwise, kStaged, kFmaChain };  // as in arithmetic/steps.py
#include "generated/config.h"

// An array's axes. Those that belong to b are stored transposed, so that the rows always cross the tile and the columns
// run along K. Arrays shaped like the output have its rows and columns.
constexpr int kBatchAxes = 3, kRowAxis = 3, kColumnAxis = 4;

struct BatchIndex {
  u32 along[kBatchAxes];

  INLINE static BatchIndex of(const Job& job, u32 flat) {
    BatchIndex index = {};
    if (flat)
      EACH(inner, kBatchAxes) {
        const int axis = kBatchAxes - 1 - inner;
        index.along[axis] = axis ? flat % job.batch[axis] : flat;
        flat /= job.batch[axis];
      }
    return index;
  }
};

// One matrix product of the batch.
struct Member {
  const Job& job;
  const BatchIndex index;

  INLINE Member(const Job& job, BatchIndex index) : job(job), index(index) {}

  INLINE Matrix operator[](const Strided& array) const {
    u8* data = array.data;
    EACH(axis, kBatchAxes) data += index.along[axis] * array.strides[axis];
    return {data, array.strides[kRowAxis], array.strides[kColumnAxis]};
  }
};
