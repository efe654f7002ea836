// What the linear kernels for any GPU share. A block takes a strip of 16 rows of the weight, and a
// few tokens. Its warps split K, and are reduced in a fixed order. The four lanes of a quad take a
// run of 8 neighbouring columns each, in two neighbouring rows.
#pragma once

#include "common/activations.cuh"
#include "common/rows.cuh"
#include "common/vector.cuh"
#include "linear/grouping.cuh"
#include "linear/tiles.cuh"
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
  const Rows<T>& out;
  const Grouping& grouping;
  i64 matrix_rows = grouping.matrix_rows ? grouping.matrix_rows : out.columns.value;
  u32 strips = (matrix_rows + kStripRows - 1) / kStripRows;
  i64 first_row = i64(blockIdx.x % strips) * kStripRows;  // within the matrix
  i64 first_token = i64(blockIdx.x / strips) * kTokens;   // of x
  int tokens = min(out.count - first_token, i64(kTokens));
  u32 earlier_rows = 0;  // of the matrices before the block's

  __device__ TokenBlock token_block() const {
    return grouping.routing.token_block(blockIdx.x / strips);
  }

  // For a grouped product, before all else. False if the block has nothing to do.
  __device__ bool take_token_block() {
    await_earlier_kernels<false>();
    if (blockIdx.x / strips >= grouping.routing.token_block_count()) return false;
    const TokenBlock block = token_block();
    first_token = grouping.first_row_of_x(block), tokens = block.count;
    earlier_rows = block.expert * grouping.matrix_rows;
    return tokens > 0;
  }

  // One of the lane's two rows, as tiles number them. Past the edge, it reads the last one again.
  __device__ i64 tiled_row(int r) const {
    return earlier_rows + min(first_row + threadIdx.x % kWarpSize / kQuad * 2 + r, matrix_rows - 1);
  }

  // The same row in the weight as it is stored.
  __device__ i64 row(int r) const {
    if (!grouping.gate_first) return tiled_row(r);
    return earlier_rows + gate_first_row(tiled_row(r) - earlier_rows, matrix_rows / 2);
  }

  // Reduces the warps' accumulators, adds the bias, applies any gate, and stores.
  template <class WarpAccumulator, class B>
  __device__ void epilogue(const WarpAccumulator& accumulator, const B* bias) const {
    __shared__ float totals[kWarps][kTokens][kStripRows];
    accumulator.write(totals[threadIdx.x / kWarpSize], threadIdx.x % kWarpSize);
    __syncthreads();
    const auto total = [&](int token, int r) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        if (w * kWarpSize < blockDim.x) sum += totals[w][token][r];
      }
      if (bias) sum += convert<float>(bias[earlier_rows + first_row + r]);
      return sum;
    };
    // Reading the token block again spares the registers that would hold it throughout.
    const i64 first_result =
        grouping.matrix_rows ? token_block().first : i64(blockIdx.x / strips) * kTokens;
    const int r = threadIdx.x % kStripRows;
    if (first_row + r >= matrix_rows || (grouping.activation && r % 2)) return;
    for (int token = threadIdx.x / kStripRows; token < tokens; token += blockDim.x / kStripRows) {
      float value = total(token, r);
      if (grouping.activation) {
        const float up = total(token, r + 1);
        with_activation(grouping.activation,
                        [&](auto function) { value = function.gated(value, up); });
      }
      out.row(first_result + token)[(first_row + r) >> bool(grouping.activation)] =
          convert<T>(value);
    }
  }
};
