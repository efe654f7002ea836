// x @ weight.T and its epilogue, for so few tokens that reading the weight is all the work.
//
// The weight goes from memory straight to the tensor cores, as their A operand. An MMA takes 16
// columns, four from each lane of a quad. Any 16 will do if x's are the same, so a lane's vector
// serves two MMAs as it lies. That takes sm_80; before it, and for float32, plain FMAs do the work.
#include "linear/strip.cuh"

template <class T>
__device__ void multiply_by_fmas(const Rows<const T>& weight, const Rows<const T>& x,
                                 const Strip<T, FmaAccumulator::kTokens>& strip) {
  const T* const rows[] = {weight.row(strip.row(0)), weight.row(strip.row(1))};
  const i64 columns = x.columns.value;
  await_earlier_kernels();

  FmaAccumulator accumulator;
  const i64 first = threadIdx.x / kWarpSize * kStep + threadIdx.x % kQuad * kRun;
  for (i64 column = first; column < columns; column += blockDim.x / kWarpSize * kStep) {
    Run weights[2];
    load_run(rows[0], column, columns, weights[0]);
    load_run(rows[1], column, columns, weights[1]);
    accumulator.add(weights, strip.tokens, [&](int token, Run& run) {
      load_run(x.row(strip.first_token + token), column, columns, run);
    });
  }
  strip.finish(accumulator);
}

#if __CUDA_ARCH__ >= 800
// A warp takes eight steps in a row, with the loads of kDepth of them in flight together.
// `rows` are the lane's two of the weight, and then one of x for every eight tokens.
template <int kTokens, bool kAligned, class T>
__device__ void multiply_by_mmas(const Rows<const T>& weight, const Rows<const T>& x,
                                 const Strip<T, kTokens>& strip) {
  // With 16 tokens, eight steps in flight would spill on sm_86, which also runs sm_80's PTX.
  constexpr int kDepth = !kAligned ? 1 : kTokens > 8 && __CUDA_ARCH__ < 900 ? 4 : 8;
  constexpr int kChunk = 8 * kStep;
  const i64 columns = x.columns.value;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int sweep = blockDim.x / kWarpSize * kChunk;
  const auto token = [&](int i) { return x.row(strip.first_token + min(i, strip.tokens - 1)); };
  const T* rows[] = {weight.row(strip.row(0)), weight.row(strip.row(1)), token(lane / kQuad),
                     token(lane / kQuad + 8)};
  constexpr int kRows = 2 + kTokens / 8;
  const int own = lane % kQuad * kRun;
#pragma unroll
  for (const T*& row : rows) row += warp * kChunk + own;
  await_earlier_kernels();

  MmaAccumulator<kTokens> accumulator;
  for (i64 remaining = columns - warp * kChunk; remaining > 0; remaining -= sweep) {
#pragma unroll 1
    for (int offset = 0; offset < kChunk; offset += kDepth * kStep) {
      const int left = int(min(remaining, i64(kChunk))) - offset - own;
      Vector<T> runs[kDepth][kRows] = {};
#pragma unroll
      for (int i = 0; i < kDepth * kRows; ++i) {
        const int at = i / kRows * kStep;
        const T* const from = rows[i % kRows] + offset + at;
        Vector<T>& run = runs[i / kRows][i % kRows];
        if constexpr (!kAligned) {
          run = Vector<T>::of([&](int j) { return at + j < left ? from[j] : T{}; });
        } else if (i % kRows < 2) {
          load_once_if(at < left, from, l2_policy(true), run.words);
        } else if (at < left) {
          run = load(from);
        }
      }
#pragma unroll
      for (const auto& step : runs) {
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) {
          const auto &even = step[0].words, &odd = step[1].words, &b = step[2 + i / 2].words;
          const int w = i % 2 * 2;
          mma<T>(accumulator.acc + i / 2 * 4, {even[w], odd[w], even[w + 1], odd[w + 1]}, b[w],
                 b[w + 1]);
        }
      }
    }
#pragma unroll
    for (const T*& row : rows) row += sweep;
  }
  strip.finish(accumulator);
}
#endif

// kAligned says that the rows of the weight and of x are whole, aligned vectors. It changes no bit.
template <class T, int kTokens, bool kAligned>
__global__ void __launch_bounds__(kThreads, 2)
    linear(Rows<const T> weight, Rows<const T> x, const __grid_constant__ Epilogue<T> epilogue) {
  const Grouping one_matrix = {};
#if __CUDA_ARCH__ >= 800
  if constexpr (!kSame<T, float>) {
    multiply_by_mmas<kTokens, kAligned>(weight, x, {epilogue, one_matrix});
  } else
#endif
  {
    multiply_by_fmas(weight, x, {epilogue, one_matrix});
  }
}

// For plain experts that are not in tiles.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    grouped_linear(Rows<const T> weight, Rows<const T> x,
                   const __grid_constant__ Epilogue<T> epilogue, Grouping grouping) {
  Strip<T, FmaAccumulator::kTokens> strip{epilogue, grouping};
  if (strip.take_token_block()) multiply_by_fmas(weight, x, strip);
}
