// What the attention kernels share: who sees which keys, and how the work is divided into jobs.
//
// The query heads of one KV head are packed as the rows of one matrix, token by token. So a key is
// read once for all of them, and a single token already gives the tensor cores several rows.
#pragma once

#include "common/heads.cuh"
#include "common/numeric.cuh"
#include "common/rows.cuh"
#include "ptx/dependent_launch.cuh"

// A row's largest score until it has seen a key. With -inf, masked scores would give inf - inf.
constexpr float kNoScore = -0x1.fffffep127f;

// A tile of query rows, of one KV head of one sequence.
struct Job {
  int batch, kv_head, first_row;
};

struct Sequence {
  int length;
  float blank;  // the result of a row that sees no key
};

// From cukern/ops/attention/plans.py.
struct Problem {
  SmallDivisor group;  // query heads for each KV head
  SmallDivisor kv_heads;
  int tokens, slots, width;
  int job_rows, row_tiles;
  int caches;   // one for each KV head of each sequence
  int band;     // caches that are worked on together, so that they stay in L2
  float scale;  // of a score, times log2(e)
  bool causal;

  __device__ int rows() const { return tokens * group.value; }
  __device__ u32 jobs() const { return caches * row_tiles; }

  // In a band, the last rows come first: they see the most keys.
  __device__ Job job(u32 index) const {
    int cache = index, tile = 0;
    if (row_tiles > 1) {
      const u32 first = index / (band * row_tiles) * band, within = index - first * row_tiles;
      const u32 here = min(band, caches - first);
      cache = first + within % here, tile = row_tiles - 1 - within / here;
    }
    return {cache / kv_heads, cache % kv_heads, tile * job_rows};
  }

  // A length that the cache cannot have reads nothing, and gives NaN.
  __device__ Sequence sequence(const Indexes& lengths, int batch) const {
    const i64 length = lengths.data ? lengths(0, batch) : slots;
    return u64(length) <= u64(slots) ? Sequence{int(length), 0} : Sequence{0, not_a_number()};
  }

  // How many keys a row sees. The queries are their sequence's last tokens.
  __device__ int visible(int row, int length) const {
    return causal ? max(length - max(tokens - 1 - row / group, 0), 0) : length;
  }

  template <class T>
  __device__ T* head(const Heads<T>& heads, Job job, int row) const {
    return heads.at(job.batch, row / group, job.kv_head * group.value + row % group);
  }
};
