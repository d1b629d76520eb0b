// A row-major b of one-byte codes is read across its lines, a word of four lines at a time. Two neighbouring lanes each
// want a chunk from two of those lines. One reads the even values of K and the other the odd ones, and then they trade.
#pragma once
#include "ptx.cuh"

struct Across {
  INLINE static void fetch(uint4* words, const u8* line, i64 stride, int k) {
    const u8* address = (const u8*)((u64)line & ~3ull) + (u32)(k + threadIdx.x % 2) * stride;
    u32 read[8];
    EACH(index, 8) read[index] = load_word(address), address += 2 * stride;
    EACH(half, 2) words[half] = {read[4 * half], read[4 * half + 1], read[4 * half + 2], read[4 * half + 3]};
  }

  INLINE static void sort_into_lines(uint4* words) {
    u32 twos[8], lines[2][4];  // two values of K from the first line, then from the second
    EACH(index, 8) {
      const u32 own = word_of(words[index / 4], index % 4);
      twos[index] = __byte_perm(own, __shfl_xor_sync(~0u, own, 1), threadIdx.x % 2 ? 0x3726 : 0x5140);
    }
    EACH(line, 2) {
      EACH(word, 4) lines[line][word] = __byte_perm(twos[2 * word], twos[2 * word + 1], line ? 0x7632 : 0x5410);
      words[line] = {lines[line][0], lines[line][1], lines[line][2], lines[line][3]};
    }
  }
};
