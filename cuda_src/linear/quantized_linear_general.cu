// x @ W.T and its epilogue, for any GPU, shape, dtype and format, from a weight as it is stored.
// W may be a stack of experts: see grouping.cuh.
//
// A block takes a strip (strip.cuh) and 8 or 32 tokens. Its lanes decode their runs exactly as
// dequantize does. For 16-bit x they then go through the tensor cores as TF32, which has float16's
// precision and bfloat16's range. That takes sm_80; before it, and for float32, plain FMAs do.
#include "formats/all.cuh"
#include "linear/strip.cuh"

#if __CUDA_ARCH__ >= 800
struct Tf32Accumulator : MmaAccumulator<32> {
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
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        const Fragment a = {rounded(weights[0][i]), rounded(weights[1][i]),
                            rounded(weights[0][i + 1]), rounded(weights[1][i + 1])};
        mma_tf32(acc + 4 * eight, a, __float_as_uint(run[i]), __float_as_uint(run[i + 1]));
      }
    }
  }
};
#else
using Tf32Accumulator = FmaAccumulator;
#endif

template <class T>
struct AccumulatorFor : Tf32Accumulator {};
template <>
struct AccumulatorFor<float> : FmaAccumulator {};

// A run that is gathered from tiles, for a tiled layer that is called with float32. Where K is no
// multiple of kRun, a row's last run ends in the tiles' padding, and any may straddle two blocks.
struct GatheredRun {
  u64 codes = 0;
  float scales[2];
  int in_first;  // how many of its elements surely have the first scale

  template <class Weight>
  __device__ GatheredRun(const Weight& weight, Tiles tiles, i64 tiled_row, i64 row, u32 column,
                         u32 columns) {
    constexpr int kBits = Weight::kTileBits;
    const auto* tiled = reinterpret_cast<const u8*>(weight.codes);
    tiles.bits = kBits, tiles.for_table = kBits == 4;  // as they were, but now constants
    column = min(column, (columns - 1) / kRun * kRun);
    tiled += tiles.tile(tiled_row, column);
#pragma unroll
    for (int i = 0; i < kBits; ++i) {
      codes |= u64(tiled[tiles.low(tiled_row, column + i * 8 / kBits).byte]) << 8 * i;
    }
    const i64 first = row * columns + column;
    const int count = min(columns - column, kRun);
    in_first = kRun - u32(first) % kRun;
    scales[0] = weight.scale(first);
    scales[1] = in_first < count ? weight.scale(first + in_first) : scales[0];
  }

  __device__ Group group_of(int i) const { return {codes, i < in_first ? scales[0] : scales[1]}; }
};

// The blocks that must fit a multiprocessor. Unbound (0), the compiler would spill some variants
// for 16-bit x, to fit three.
template <class T, class Weight>
#if __CUDA_ARCH__ >= 1000
constexpr int kResident = sizeof(T) == 2 ? 2 : 0;
#else
constexpr int kResident = sizeof(T) == 2 && Weight::kTileBits != 4 ? 2 : 0;
#endif

// `in_runs` says that the weight can fetch every run whole.
template <class T, class Weight>
__global__ void __launch_bounds__(kThreads, kResident<T, Weight>)
    quantized_linear_general(Weight weight, Tiles tiles, bool in_runs, Rows<const T> x,
                             const __grid_constant__ Epilogue<T> epilogue,
                             const __grid_constant__ Grouping grouping) {
  constexpr int kTokens = AccumulatorFor<T>::kTokens;
  Strip<T, kTokens> strip{epilogue, grouping};
  if (grouping && !strip.take_token_block()) return;
  const i64 columns = x.columns.value;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  __shared__ i64 x_starts[kTokens];
  if (threadIdx.x < strip.tokens) {
    x_starts[threadIdx.x] = x.row(strip.first_token + threadIdx.x) - x.data;
  }
  await_earlier_kernels();
  const auto decode = weight.decoder();
  __syncthreads();

  // The lane's two rows are kept as 32-bit offsets: as 64-bit numbers they would spill on sm_120.
  const int row_offsets[] = {int(strip.row(0) - strip.first_row),
                             int(strip.row(1) - strip.first_row)};
  const auto row = [&](int r) { return strip.first_row + row_offsets[r]; };

  // Past the end, a lane reads the last run again. x is zero there.
  const auto run_start = [&](int r, i64 column) {
    return row(r) * columns + min(column, columns - kRun);
  };

  AccumulatorFor<T> accumulator;
  const auto add = [&](i64 column, auto value) {
    Run weights[2];
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) weights[i / kRun][i % kRun] = value(i / kRun, i % kRun);
    accumulator.add(weights, strip.tokens, [&](int token, Run& run) {
      load_run(x.data + x_starts[token], column, columns, run);
    });
  };

  // A warp takes kDepth steps in a row. All three paths add the same terms in the same order.
  // A run that is larger than a Group has gathered its elements, which is enough loads in flight.
  using Fetched = decltype(weight.template fetch<kRun>(0));
  constexpr int kDepth = sizeof(Fetched) > sizeof(Group) ? 1 : AccumulatorFor<T>::kDepth;
  const int offset = lane % kQuad * kRun;
  for (i64 start = warp * kDepth * kStep; start < columns; start += kWarps * kDepth * kStep) {
    if constexpr (kSame<T, float> && Weight::kTileBits) {
      static_assert(kDepth == 1);
      if (tiles.per_strip) {
        const u32 column = start + offset;
        const auto run = [&](int r) {
          return GatheredRun(weight, tiles, strip.tiled_row(r), row(r), column, columns);
        };
        const GatheredRun runs[2] = {run(0), run(1)};
        add(start + offset, [&](int r, int i) { return decode(runs[r].group_of(i), i); });
        continue;
      }
    }
    const int steps = min((columns - start + kStep - 1) / kStep, i64(kDepth));
    if (kAlwaysFetches<Weight> || in_runs) {
      i64 firsts[2 * kDepth];
#pragma unroll
      for (int i = 0; i < 2 * kDepth; ++i)
        firsts[i] = run_start(i % 2, start + i / 2 * kStep + offset);
      Fetched groups[kDepth][2];  // all loaded before any is needed
      fetch_together(weight, [&](const auto& typed) {
#pragma unroll
        for (int i = 0; i < 2 * kDepth; ++i) {
          groups[i / 2][i % 2] = typed.template fetch<kRun>(firsts[i]);
        }
      });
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
          return column + i < columns ? weight.value(row(r) * columns + column + i) : 0.0f;
        });
      }
    }
  }

  strip.finish(accumulator);
}
