// For a kernel that `Operation.over` launches: which element a thread takes, and where that lies in each array.
#pragma once
#include "formats.cuh"
#include "generated/Extent.h"
#include "generated/Strided.h"

constexpr int kAxes = sizeof(Extent) / sizeof(int), kBlockThreads = 256;

#define OPERATION_KERNEL(name, Arguments) \
  extern "C" __global__ void __launch_bounds__(kBlockThreads) name(const __grid_constant__ Arguments arguments)

// kThreadsEach neighbouring threads share an element, and walk the last kWhole axes themselves.
template <int kWhole = 0, int kThreadsEach = 1> struct Element {
  const u32 flat;  // within this launch
  u32 along[kAxes - kWhole];
  bool exists;  // the last thread block may reach past the end

  INLINE explicit Element(const Extent& extent)
      : Element(extent, (blockIdx.x * kBlockThreads + threadIdx.x) / kThreadsEach) {}

  INLINE Element(const Extent& extent, u32 flat) : flat(flat) {
    u32 rest = flat;
    EACH(inner, kAxes - kWhole) {
      const u32 axis = kAxes - kWhole - 1 - inner, length = extent.lengths[axis];
      if (rest < length) along[axis] = rest, rest = 0;  // most launches have one or two axes, and division is slow
      else along[axis] = rest % length, rest /= length;
    }
    exists = !rest;
  }

  INLINE u8* in(const Strided& array) const {
    u8* address = array.data;
    EACH(axis, kAxes - kWhole) address += along[axis] * array.strides[axis];
    return address;
  }
};
