// Brings a span of both operands from global memory into registers, a step ahead of its use.
#pragma once
#include "across.cuh"
#include "lines.cuh"

// A thread's share comes in these: one chunk from each of two neighbouring lines.
struct ChunkPair {
  int pair, chunk;  // the pairs of b follow those of a
  bool of_b;
  uint4 codes[2];
};

// Show `visit` whether the chunks belong to b, and their format, both as constants.
template <class Visit> INLINE void on_side(const ChunkPair& chunks, Visit visit) {
  if (chunks.of_b) visit(true, kFormatB);
  else visit(false, kFormatA);
}

class Loader {
  static constexpr int kChunkPairs = kLines / 2 * kChunks, kChunkPairsOfA = kTileM / 2 * kChunks;
  static constexpr int kShare = ceil_div(kChunkPairs, Producers::kCount);
  static_assert(!kReadsAcross || (kSize == 1 && kChunkPairs % 32 == 0 && kChunkPairsOfA % 32 == 0),
                "whole warps trade bytes");
  uint4 codes[kShare][2];

  // Neighbouring lanes take neighbouring bytes, whichever way those run. The tiles for few rows skip the rows that a
  // lacks: those keep whatever the panel held, and nothing stores their results.
  template <class Visit> INLINE void each_share(const Job& job, bool b_across, Visit visit) {
    each_own<Producers, kChunkPairs>([&](int share, u32 item) {
      const u32 in_b = item - kChunkPairsOfA;
      const bool of_b = item >= kChunkPairsOfA, across = of_b && b_across;
      const int pair = across ? kTileM / 2 + in_b % (kTileN / 2) : item / kChunks;
      if (!kFewRows || of_b || 2 * pair < job.m)
        visit(codes[share], ChunkPair{pair, int(across ? in_b / (kTileN / 2) : item % kChunks), of_b});
    });
  }

  INLINE static bool b_across(const Job& job) { return kReadsAcross && job.b_across; }

  INLINE void fetch_whole(const Job& job, const LineStarts& starts, int first, bool b_across) {
    each_share(job, b_across, [&](uint4* lines, const ChunkPair& chunks) {
      const u8* const* from = starts.codes + 2 * chunks.pair;
      const int k = first + chunks.chunk * kPerChunk;
      if (b_across && chunks.of_b) Across::fetch(lines, from[0], job.codes[1].strides[kColumnAxis], k);
      else
        EACH(line, 2) lines[line] = load_chunk(from[line] + (u32)(k * kSize));
    });
    if (b_across)  // each value of K lies in a row of its own, so no load has asked for those to come
      each_own<Producers, kDepth>([&](int, int ahead) {
        const u32 k = min(first + 2 * kDepth + ahead, job.k - 1);
        prefetch(starts.codes[kTileM] + k * job.codes[1].strides[kColumnAxis]);
      });
  }

 public:
  // Threads that only stage have nothing to hide a fetch behind but staging. That takes registers for two spans.
  static constexpr bool kFetchesFirst = kProducers && kShare == 1 && (!kProducerRegisters || kProducerRegisters >= 48);

  // Move the codes to registers of their own. Left to itself, the compiler would rather move the next span's, and
  // wait for them to do so.
  INLINE void set_apart(const Job& job) {
    const u32 one = min(job.parts, 1);
    EACH(share, kShare)
      EACH(line, 2) {
        uint4& words = codes[share][line];
        words = {times(words.x, one), times(words.y, one), times(words.z, one), times(words.w, one)};
      }
  }

  INLINE void fetch(const Job& job, const LineStarts& starts, const Span& span) {
    if (job.whole_chunks && span.length == kDepth) {
      b_across(job) ? fetch_whole(job, starts, span.k, true) : fetch_whole(job, starts, span.k, false);
    } else if (span.length) {
      each_share(job, b_across(job), [&](uint4* lines, const ChunkPair& chunks) {
        const i64 stride = job.codes[chunks.of_b].strides[kColumnAxis];
        const int count = span.length - chunks.chunk * kPerChunk;
        const bool whole = job.whole_chunks && count >= kPerChunk && !(chunks.of_b && b_across(job));
        EACH(line, 2) {
          const u8* address = starts.codes[2 * chunks.pair + line] + (span.k + chunks.chunk * kPerChunk) * stride;
          lines[line] = whole ? load_chunk(address) : gather_chunk<kSize>(address, stride, count);
        }
      });
    }
  }

  template <class Visit> INLINE void each_chunk_pair(const Job& job, const Span& span, Visit visit) {
    if (b_across(job) && span.length == kDepth)
      each_share(job, true, [](uint4* words, const ChunkPair& chunks) {
        if (chunks.of_b) Across::sort_into_lines(words);
      });
    each_share(job, b_across(job), [&](uint4* lines, const ChunkPair& chunks) {
      visit(ChunkPair{chunks.pair, chunks.chunk, chunks.of_b, {lines[0], lines[1]}});
    });
  }
};
