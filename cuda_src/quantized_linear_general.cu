// out = x @ W.T + bias for any GPU, shape and dtype, from a weight as its checkpoint has it.
//
// A block takes a strip (strip.cuh) and 8 or 32 tokens. Its lanes decode their runs exactly as
// dequantize does. For 16-bit x they then go through the tensor cores as TF32, which has float16's
// precision and bfloat16's range. That takes sm_80; before it, and for float32, plain FMAs do.
#include "formats.cuh"
#include "strip.cuh"

#if __CUDA_ARCH__ >= 800
struct ByTensorCores : TokenSums<32> {
  static constexpr int kDepth = 4;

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
      float* const d = sums + 4 * eight;
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(rounded(weights[0][i])), "r"(rounded(weights[1][i])),
              "r"(rounded(weights[0][i + 1])), "r"(rounded(weights[1][i + 1])),
              "r"(__float_as_uint(run[i])), "r"(__float_as_uint(run[i + 1])));
      }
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
  const Strip<T, kTokens> strip{out};
  const i64 columns = x.columns.value;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  __shared__ i64 x_starts[kTokens];
  if (threadIdx.x < strip.tokens) {
    x_starts[threadIdx.x] = x.row(strip.first_token + threadIdx.x) - x.data;
  }
  await_earlier_kernels();
  const auto decode = format.decoder();
  __syncthreads();

  // Past the end, a lane reads the last run again. x is zero there.
  const auto fetch = [&](int r, i64 column) -> Group {
    column = min(column, columns - kRun);
    const i64 index = strip.row(r) * columns + column;
    if (!kSame<T, float> || !tiles.per_strip) return format.template fetch<kRun>(index);
    const auto* tiled = reinterpret_cast<const u8*>(format.codes);
    return {gather_codes<kBits>(tiled, tiles, strip.row(r), column), format.scale(index)};
  };

  Summing<T> summing;
  const auto add = [&](i64 column, auto weight) {
    Run weights[2];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) weights[i / kRun][i % kRun] = weight(i / kRun, i % kRun);
    summing.add(weights, strip.tokens, [&](int token, Run& run) {
      load_run(x.data + x_starts[token], column, columns, run);
    });
  };

  // A warp takes kDepth steps in a row. Both loops add the same terms in the same order.
  constexpr int kDepth = Summing<T>::kDepth;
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
          return column + i < columns ? format.value(strip.row(r) * columns + column + i) : 0.0f;
        });
      }
    }
  }

  strip.finish(summing, bias);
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
