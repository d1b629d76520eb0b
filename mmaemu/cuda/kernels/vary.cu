// New lines from old ones, with the edges that a generator aimed at left where they are: a line may change its sign,
// and its values get other low bits. Equal magnitudes stay equal. Zeros, powers of two, NaN and Inf stay as they are.
#include "elements.cuh"
#include "generated/VaryArguments.h"

// The finaliser of SplitMix64.
INLINE u64 scrambled(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9, x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

OPERATION_KERNEL(vary, VaryArguments) {
  const Element<> element(arguments.extent);
  if (!element.exists) return;
  const u8* source = element.in(arguments.x);
  const u64 code = arguments.size == 8 ? *(const u64*)source : load_code(source, arguments.size);
  const u64 sign = 1ull << arguments.bits - 1, fraction = (1ull << arguments.fraction_bits) - 1;
  const u64 line = scrambled(scrambled(arguments.seed) + (u64)element.in(arguments.line));
  const u64 magnitude = code & sign - 1, noise = scrambled(line + magnitude);
  const u64 changed = magnitude ^ noise & fraction >> (u32)(noise >> 56) % arguments.fraction_bits;
  const bool stays = !(magnitude & fraction) || max(magnitude, changed) > (u64)arguments.largest;
  const u64 varied = (code ^ line) & sign | (stays ? magnitude : changed);
  if (arguments.size == 8) *(u64*)element.in(arguments.out) = varied;
  else store_code(element.in(arguments.out), arguments.size, varied);
}
