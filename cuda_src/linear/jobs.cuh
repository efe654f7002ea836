// How the tiled kernels divide a product. A job is an output tile: some strips of W against some
// tokens. A block takes a job, and its warps divide the strips and, by split-K, the columns.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/mma.cuh"

// From cukern/ops/quantized_linear/jobs.py.
struct Jobs {
  u32 strips;  // of each
  u32 row_blocks, token_blocks;
};

// A job's first strip and first token.
struct Job {
  u32 strip, token;
};

// Jobs go through the rows for a band of token blocks at a time, so that the band's x stays in L2.
template <int kTokens>
__device__ Job job_at(const Jobs& jobs, u32 index) {
  constexpr u32 kBand = 4;
  if (jobs.token_blocks == 1) return {index * jobs.strips, 0};
  const u32 per_band = kBand * jobs.row_blocks;
  const u32 first = index / per_band * kBand, within = index % per_band;
  const u32 width = min(kBand, jobs.token_blocks - first);
  return {within / width * jobs.strips, (first + within % width) * kTokens};
}

// Which of a job's rows a warp takes, and which split of K.
struct WarpTile {
  u32 row, split;
};

enum NamedBarrier {
  kPrologueDone = 1,
  kTokenStaged,
  kMainloopDone,
  kPartialsStored,
  kFirstFreeBarrier
};

// A warp's Accumulator<N> in shared memory.
template <int N>
struct Partials {
  static constexpr int kVectors = N / 8;
  float4 vectors[kVectors][kWarpSize];

  __device__ static float4 vector_of(const Accumulator<N>& acc, int i) {
    return {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
  }

  __device__ float4& own(int i) { return vectors[i][threadIdx.x % kWarpSize]; }
};

template <int N>
__device__ void add_partials(Partials<N>* partials, u32 count, Accumulator<N>& acc) {
#pragma unroll(N == 8 ? 4 : 1)
  for (Partials<N>* partial = partials; partial < partials + count; ++partial) {
#pragma unroll
    for (int i = 0; i < Partials<N>::kVectors; ++i) {
      const auto [a, b, c, d] = partial->own(i);
      acc[4 * i] += a, acc[4 * i + 1] += b, acc[4 * i + 2] += c, acc[4 * i + 3] += d;
    }
  }
}

// The split-K reduction among a block's rows * splits warps, in a fixed order. It writes
// rows * (splits - 1) Partials once all have left their main loops, so those may lie over the
// pipeline stages. True for the warps that end up with the sums.
template <int N>
__device__ bool reduce_among_warps(Partials<N>* partials, WarpTile warp, u32 rows, u32 splits,
                                   Accumulator<N>& acc) {
  const u32 others = splits - 1, warps = rows * splits;
  if (!others) return true;
  partials += warp.row * others;
  named_barrier_sync(kMainloopDone, warps);
  if (warp.split) {
#pragma unroll
    for (int i = 0; i < Partials<N>::kVectors; ++i) {
      partials[warp.split - 1].own(i) = Partials<N>::vector_of(acc, i);
    }
    named_barrier_arrive(kPartialsStored, warps);
    return false;
  }
  named_barrier_sync(kPartialsStored, warps);
  add_partials(partials, others, acc);
  return true;
}
