// out = x @ W.T + bias for any GPU, shape and dtype, from a weight as its checkpoint has it.
//
// A block takes 16 rows of W, and 8 or 32 tokens. Its warps share K, and add up in a fixed order.
// The four lanes of a quad decode 8 neighbouring weights each, in two rows, exactly as dequantize
// does. For 16-bit x they then go through the tensor cores as TF32, which has float16's precision
// and bfloat16's range. That takes sm_80; before it, and for float32, they go through plain FMAs.
#include "formats.cuh"
#include "ptx.cuh"
#include "rows.cuh"
#include "tiles.cuh"
#include "vector.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kRun = 8;  // the columns that a lane takes at a time
constexpr int kQuad = 4;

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

// Two ways for a warp to sum. `x(token, run)` loads a run of x for one of the first `tokens`.
struct ByFmas {
  static constexpr int kTokens = 8, kDepth = 1;
  float sums[kTokens][2] = {};

  template <class X>
  __device__ void add(const Run (&weights)[2], int tokens, X x) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (token >= tokens) break;
      Run run;
      x(token, run);
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) sums[token][i % 2] += weights[i % 2][i / 2] * run[i / 2];
    }
  }

  __device__ void write(float (&totals)[kTokens][kStripRows], int lane) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      float sum = sums[i / 2][i % 2];
      sum += __shfl_xor_sync(kWholeWarp, sum, 1);
      sum += __shfl_xor_sync(kWholeWarp, sum, 2);
      if (lane % kQuad == 0) totals[i / 2][lane / kQuad * 2 + i % 2] = sum;
    }
  }
};

#if __CUDA_ARCH__ >= 800
struct ByTensorCores {
  static constexpr int kTokens = 32, kDepth = 4;
  float sums[kTokens / 8][4] = {};

  // The tensor cores cut off the last 13 bits, of which x has none. Adding about half a last place
  // first makes that a rounding. cvt.rna would take four instructions.
  __device__ static u32 rounded(float value) { return __float_as_uint(value * (1 + 0.7f / 2048)); }

  // An MMA takes 8 columns, two from each lane of a quad. Any 8 will do, if x's are the same.
  template <class X>
  __device__ void add(const Run (&weights)[2], int tokens, X x) {
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; ++eight) {
      if (8 * eight >= tokens) break;
      Run run;
      x(min(8 * eight + int(threadIdx.x % kWarpSize / kQuad), tokens - 1), run);
      auto& [a, b, c, d] = sums[eight];
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
            : "r"(rounded(weights[0][i])), "r"(rounded(weights[1][i])),
              "r"(rounded(weights[0][i + 1])), "r"(rounded(weights[1][i + 1])),
              "r"(__float_as_uint(run[i])), "r"(__float_as_uint(run[i + 1])));
      }
    }
  }

  __device__ void write(float (&totals)[kTokens][kStripRows], int lane) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = i / 4 * 8 + lane % kQuad * 2 + i % 2;
      totals[token][lane / kQuad * 2 + i / 2 % 2] = sums[i / 4][i % 4];
    }
  }
};
#else
using ByTensorCores = ByFmas;
#endif

template <class T>
struct Summing : ByTensorCores {};
template <>
struct Summing<float> : ByFmas {};

// A run's codes, out of tiles: the layer has them so, and x is float32.
template <int kBits>
__device__ u64 gather_codes(const u8* tiled, const Tiles& tiles, i64 row, u32 column) {
  u64 bytes = 0;
#pragma unroll
  for (int i = 0; i < kBits; ++i) {
    bytes |= u64(tiled[tiles.code(row, column + i * 8 / kBits)]) << 8 * i;
  }
  return bytes;
}

// `in_runs` says that every run is whole and has one scale, and that its codes are aligned.
template <int kBits, class Format, class T>
__device__ void multiply_strip(const Format& format, const Tiles& tiles, bool in_runs,
                               const Rows<const T>& x, const float* bias, const Rows<T>& out) {
  constexpr int kTokens = Summing<T>::kTokens;
  const i64 columns = x.columns.value, rows = out.columns.value;
  const u32 strips = (rows + kStripRows - 1) / kStripRows;
  const i64 first_row = i64(blockIdx.x % strips) * kStripRows;
  const i64 first_token = i64(blockIdx.x / strips) * kTokens;
  const int tokens = min(out.count - first_token, i64(kTokens));
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  __shared__ i64 x_starts[kTokens];
  if (threadIdx.x < tokens) x_starts[threadIdx.x] = x.row(first_token + threadIdx.x) - x.data;
  await_earlier_kernels();
  const auto decode = format.decoder();
  __syncthreads();

  // Past an edge, a lane reads the last row or run again. x is zero there.
  const auto row = [&](int r) { return min(first_row + lane / kQuad * 2 + r, rows - 1); };
  const auto fetch = [&](int r, i64 column) -> Group {
    column = min(column, columns - kRun);
    const i64 index = row(r) * columns + column;
    if (!kSame<T, float> || !tiles.per_strip) return format.template fetch<kRun>(index);
    const auto* tiled = reinterpret_cast<const u8*>(format.codes);
    return {gather_codes<kBits>(tiled, tiles, row(r), column), format.scale(index)};
  };

  Summing<T> summing;
  const auto add = [&](i64 column, auto weight) {
    Run weights[2];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) weights[i / kRun][i % kRun] = weight(i / kRun, i % kRun);
    summing.add(weights, tokens, [&](int token, Run& run) {
      load_run(x.data + x_starts[token], column, columns, run);
    });
  };

  // A warp takes kDepth steps in a row. Both loops add the same terms in the same order.
  constexpr int kStep = kQuad * kRun, kDepth = Summing<T>::kDepth;
  const int offset = lane % kQuad * kRun;
  for (i64 start = warp * kDepth * kStep; start < columns; start += kWarps * kDepth * kStep) {
    const int steps = min((columns - start + kStep - 1) / kStep, i64(kDepth));
    if (in_runs) {
      Group groups[kDepth][2];  // all asked for before any is needed
#pragma unroll
      for (int i = 0; i < 2 * kDepth; ++i) {
        groups[i / 2][i % 2] = fetch(i % 2, start + i / 2 * kStep + offset);
      }
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        if (step >= steps) break;
        add(start + step * kStep + offset,
            [&](int r, int i) { return decode(groups[step][r], i); });
      }
    } else {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const i64 column = start + step * kStep + offset;
        add(column, [&](int r, int i) {
          return column + i < columns ? format.value(row(r) * columns + column + i) : 0.0f;
        });
      }
    }
  }

  __shared__ float totals[kWarps][kTokens][kStripRows];
  summing.write(totals[warp], lane);
  __syncthreads();
  const int r = threadIdx.x % kStripRows;
  if (first_row + r >= rows) return;
  for (int token = threadIdx.x / kStripRows; token < tokens; token += kThreads / kStripRows) {
    float sum = 0;
#pragma unroll
    for (const auto& part : totals) sum += part[token][r];
    if (bias) sum += bias[first_row + r];
    out.row(first_token + token)[first_row + r] = convert<T>(sum);
  }
}

template <class T, int kBits, class Scale>
__global__ void __launch_bounds__(kThreads)
    linear_blockwise(const u8* codes, const Scale* scales, const float* table,
                     const float* nested_scales, const float* nested_table,
                     const float* nested_offset, u32 log2_block_size, u32 log2_nested_block_size,
                     Tiles tiles, bool in_runs, Rows<const T> x, const float* bias, Rows<T> out) {
  const Blockwise<kBits, Scale> format{
      codes,        scales,        table,           nested_scales,
      nested_table, nested_offset, log2_block_size, log2_nested_block_size};
  multiply_strip<kBits>(format, tiles, in_runs, x, bias, out);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    linear_rowwise(const void* codes, const float* scales, Tiles tiles, bool in_runs,
                   Rows<const T> x, const float* bias, Rows<T> out) {
  multiply_strip<8>(Rowwise{static_cast<const i8*>(codes), scales, x.columns}, tiles, in_runs, x,
                    bias, out);
}

// After cuBLAS, which would round its sums before it added a bias. A block takes a row.
template <class T>
__global__ void __launch_bounds__(kThreads)
    add_bias(const float* sums, const float* bias, Rows<T> out) {
  T* row = out.row(blockIdx.x);
  sums += blockIdx.x * out.columns.value;
  await_earlier_kernels();
#pragma unroll 4
  for (i64 i = threadIdx.x; i < out.columns.value; i += kThreads) {
    row[i] = convert<T>(sums[i] + bias[i]);
  }
}
