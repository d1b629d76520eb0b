// The one argument of every kernel. job.py packs it, field for field.
#pragma once
#include "matrix.cuh"

enum Slot : int { kA, kB, kC, kBlockA, kBlockB, kScaleA, kScaleB, kBias, kScaleResult, kOut, kPartials, kSlots };
enum ScaleOrder : int { kTogether, kAFirst, kBFirst };
enum Addend : int { kPlusZero, kMinusZero, kBiasAddend, kReduce };
constexpr int kBatchAxes = 3;

// In bytes. Arrays that belong to b are stored transposed, so that `row` always crosses the tile and `column` runs
// along K. Arrays shaped like the output have its rows and columns.
struct Strides {
  i64 batch[kBatchAxes], row, column;
};

struct Job {
  u8* data[kSlots];  // null where an array is absent
  double constant;
  Strides strides[kSlots];
  i64 part_stride;
  int batch[kBatchAxes], m, n, k;
  int stretch, parts, run, pairwise;  // Order, with a run of 0 for none
  int c_starts_chain;                 // c goes into the first run, not into the total
  int whole_chunks;                   // both operands can be read in aligned 16-byte chunks
  int b_across;                       // b is read instead in aligned words that run across its columns
  int scale_order, per_run, addend, scale_row_shift, scale_column_shift;  // Scaling
  Format source, bias, out;
};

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
  INLINE Member(const Job& job, u32 flat) : Member(job, BatchIndex::of(job, flat)) {}

  INLINE Matrix operator[](int slot) const {
    const Strides& strides = job.strides[slot];
    u8* data = job.data[slot];
    EACH(axis, kBatchAxes) data += index.along[axis] * strides.batch[axis];
    return {data, strides.row, strides.column};
  }
};
