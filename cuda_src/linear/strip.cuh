// What the linear kernels for any GPU share. A block takes a strip of 16 rows of the weight, and a
// few tokens. Its warps split K, and are reduced in a fixed order. The four lanes of a quad take a
// run of 8 neighbouring columns each, in two neighbouring rows.
#pragma once

#include "common/pipeline.cuh"
#include "linear/epilogue.cuh"
#include "linear/grouping.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;  // a block may have fewer
constexpr int kRun = 8;
constexpr int kStep = kQuad * kRun;  // the columns that a warp takes at a time

using Run = float[kRun];

// The values of a run, with zeros past the end of its row.
template <class T>
__device__ void load_run(const T* row, i64 column, i64 columns, Run& run) {
  if (phase(row) == 0 && column + kRun <= columns) {
    const auto vector = load<T, kRun>(row + column);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = vector[i];
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = column + i < columns ? float(row[column + i]) : 0.0f;
  }
}

// A warp's accumulator for plain FMAs. `x(token, run)` loads a run for one of the first `tokens`.
struct FmaAccumulator {
  static constexpr int kTokens = 8, kDepth = 1;
  float acc[kTokens][2] = {};

  template <class X>
  __device__ void add(const Run (&weights)[2], int tokens, X x) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (token >= tokens) break;
      Run run;
      x(token, run);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) acc[token][i % 2] += weights[i % 2][i / 2] * run[i / 2];
    }
  }

  __device__ void write(float (&totals)[kTokens][kStripRows], int lane) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      float sum = acc[i / 2][i % 2];
      sum += __shfl_xor_sync(kWholeWarp, sum, 1);
      sum += __shfl_xor_sync(kWholeWarp, sum, 2);
      if (lane % kQuad == 0) totals[i / 2][lane / kQuad * 2 + i % 2] = sum;
    }
  }
};

// A warp's accumulator on the tensor cores, whose columns are the tokens.
template <int kColumns>
struct MmaAccumulator {
  static constexpr int kTokens = kColumns;
  Accumulator<kTokens> acc = {};

  __device__ void write(float (&totals)[kTokens][kStripRows], int lane) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = i / 4 * 8 + lane % kQuad * 2 + i % 2;
      totals[token][lane / kQuad * 2 + i / 2 % 2] = acc[i];
    }
  }
};

// A block's part of `out`, in a product with one matrix or in a grouped one (grouping.cuh).
template <class T, int kTokens>
struct Strip {
  const Epilogue<T>& epilogue;
  const Grouping& grouping;
  u32 strips = (epilogue.rows + kStripRows - 1) / kStripRows;
  i64 first_row = i64(blockIdx.x % strips) * kStripRows;  // within the matrix
  i64 first_token = i64(blockIdx.x / strips) * kTokens;   // of x
  int tokens = min(epilogue.out.count - first_token, i64(kTokens));
  u32 earlier_rows = 0;  // of the matrices before the block's

  __device__ Strip(const Epilogue<T>& epilogue, const Grouping& grouping)
      : epilogue(epilogue), grouping(grouping) {
    keep_destination(first_token);
  }

  // For a grouped product, before all else. False if the block has nothing to do.
  __device__ bool take_token_block() {
    await_earlier_kernels<false>();
    if (blockIdx.x / strips >= grouping.routing.token_block_count()) return false;
    const TokenBlock own = grouping.routing.token_block(blockIdx.x / strips);
    first_token = grouping.first_row_of_x(own), tokens = own.count;
    earlier_rows = own.expert * u32(epilogue.rows);
    keep_destination(own.first);
    return tokens > 0;
  }

  // One of the lane's two rows, as tiles number them. Past the edge, it reads the last one again.
  __device__ i64 tiled_row(int r) const {
    return earlier_rows + min(own_row(r), epilogue.rows - 1);
  }

  // The same row in the weight as it is stored.
  __device__ i64 row(int r) const { return earlier_rows + epilogue.stored_row(own_row(r)); }

  // Reduces the warps' accumulators, and runs the epilogue.
  template <class WarpAccumulator>
  __device__ void finish(const WarpAccumulator& accumulator) const {
    __shared__ Totals totals;
    accumulator.write(totals[threadIdx.x / kWarpSize], threadIdx.x % kWarpSize);
    __syncthreads();
    if (epilogue.is_plain) return store(totals, epilogue.as_plain());
    store(totals, epilogue);
  }

 private:
  using Totals = float[kWarps][kTokens][kStripRows];

  // Where the block's results go. This is kept in shared memory: the main loop has no registers to
  // spare, and computing it again would put a division on a short call's critical path.
  struct Destination {
    i64 first_row, first_result;  // the second is a row of `out`
    int tokens;
    u32 earlier_rows;
  };

  __device__ static Destination& destination() {
    __shared__ Destination kept;
    return kept;
  }

  __device__ void keep_destination(i64 first_result) const {
    if (threadIdx.x == 0) destination() = {first_row, first_result, tokens, earlier_rows};
  }

  __device__ i64 own_row(int r) const {
    return first_row + threadIdx.x % kWarpSize / kQuad * 2 + r;
  }

  // A thread takes a pair of rows, for one token at a time.
  __device__ void store(const Totals& totals, const Epilogue<T>& epilogue) const {
    constexpr int kPairs = kStripRows / 2;
    const int pair = threadIdx.x % kPairs;
    const Destination to = destination();
#pragma unroll 1
    for (int token = threadIdx.x / kPairs; token < to.tokens; token += blockDim.x / kPairs) {
      const Outputs<Consecutive> at{to.first_row + 2 * pair, to.first_result + token, 1};
      const auto addends = epilogue.template load_residual<1>(at);
      RowPairs<1> y = {};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int w = 0; w < kWarps; ++w) {
          if (w * kWarpSize < blockDim.x) y[0][r] += totals[w][token][2 * pair + r];
        }
        const i64 stored = epilogue.stored_row(at.row + r);
        y[0][r] += epilogue.bias[to.earlier_rows + stored];
        if (epilogue.adapter.rank) y[0][r] += epilogue.adapter.term(at.token, stored);
      }
      epilogue.finish(y, addends, at, !grouping);
    }
  }
};
