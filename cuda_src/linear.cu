// out = x @ weight.T + bias, for so few tokens that reading the weight is all the work.
//
// The weight goes from memory straight to the tensor cores, as their A operand. An MMA takes 16
// columns, four from each lane of a quad. Any 16 will do if x's are the same, so a lane's vector
// serves two MMAs as it lies. That takes sm_80; before it, and for float32, plain FMAs do the work.
#include "strip.cuh"

template <class T, class B>
__device__ void multiply_by_fmas(const Rows<const T>& weight, const Rows<const T>& x, const B* bias,
                                 const Rows<T>& out) {
  const Strip<T, ByFmas::kTokens> strip{out};
  const T* const rows[] = {weight.row(strip.row(0)), weight.row(strip.row(1))};
  const i64 columns = x.columns.value;
  await_earlier_kernels();

  ByFmas summing;
  const i64 first = threadIdx.x / kWarpSize * kStep + threadIdx.x % kQuad * kRun;
  for (i64 column = first; column < columns; column += kWarps * kStep) {
    Run weights[2];
    load_run(rows[0], column, columns, weights[0]);
    load_run(rows[1], column, columns, weights[1]);
    summing.add(weights, strip.tokens, [&](int token, Run& run) {
      load_run(x.row(strip.first_token + token), column, columns, run);
    });
  }
  strip.finish(summing, bias);
}

#if __CUDA_ARCH__ >= 800
template <class T>
struct ByMmas : TokenSums<16> {
  static constexpr int kDepth = 4;  // steps whose loads are in flight together

  // `x(eight)` loads the run of the lane's token in that group of eight.
  template <class X>
  __device__ void add(const Vector<T> (&weights)[2], int tokens, X x) {
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; ++eight) {
      if (8 * eight >= tokens) break;
      const auto &even = weights[0].words, &odd = weights[1].words;
      const Vector<T> run = x(eight);
      mma<T>(sums + 4 * eight, {even[0], odd[0], even[1], odd[1]}, run.words[0], run.words[1]);
      mma<T>(sums + 4 * eight, {even[2], odd[2], even[3], odd[3]}, run.words[2], run.words[3]);
    }
  }
};

template <class T, class B>
__device__ void multiply_by_mmas(const Rows<const T>& weight, const Rows<const T>& x, const B* bias,
                                 const Rows<T>& out, bool aligned) {
  constexpr int kDepth = ByMmas<T>::kDepth, kSweep = kWarps * kDepth * kStep;
  const Strip<T, ByMmas<T>::kTokens> strip{out};
  const i64 columns = x.columns.value;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto token = [&](int i) { return x.row(strip.first_token + min(i, strip.tokens - 1)); };
  const T* const rows[] = {weight.row(strip.row(0)), weight.row(strip.row(1))};
  const T* const tokens[] = {token(lane / kQuad), token(lane / kQuad + 8)};

  // The first blocks may have a while to wait.
  if (blockIdx.x < 512 && warp < 2 && lane % kQuad == 0) {
    prefetch_to_l2(warp ? rows[1] : rows[0], min(columns, i64(kSweep)));
  }
  await_earlier_kernels();

  // Both loops add the same terms in the same order.
  ByMmas<T> summing;
  for (i64 start = warp * kDepth * kStep; start < columns; start += kSweep) {
    const i64 first = start + lane % kQuad * kRun;
    if (aligned && start + kDepth * kStep <= columns) {
      Vector<T> weights[kDepth][2];
#pragma unroll
      for (int i = 0; i < 2 * kDepth; ++i) {
        weights[i / 2][i % 2] = load_once(rows[i % 2] + first + i / 2 * kStep);
      }
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        summing.add(weights[step], strip.tokens,
                    [&](int eight) { return load(tokens[eight] + first + step * kStep); });
      }
    } else {
      const int steps = min((columns - start + kStep - 1) / kStep, i64(kDepth));
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const auto clipped = [&, at = first + step * kStep](const T* row) {
          if (aligned && at < columns) return load(row + at);
          return Vector<T>::of([&](int i) { return at + i < columns ? row[at + i] : T{}; });
        };
        summing.add({clipped(rows[0]), clipped(rows[1])}, strip.tokens,
                    [&](int eight) { return clipped(tokens[eight]); });
      }
    }
  }
  strip.finish(summing, bias);
}
#endif

// `aligned` says that the rows of the weight and of x are whole, aligned vectors.
template <class T, class B>
__global__ void __launch_bounds__(kThreads)
    linear(Rows<const T> weight, Rows<const T> x, const B* bias, Rows<T> out, bool aligned) {
#if __CUDA_ARCH__ >= 800
  if constexpr (!kSame<T, float>) {
    multiply_by_mmas(weight, x, bias, out, aligned);
  } else
#endif
  {
    multiply_by_fmas(weight, x, bias, out);
  }
}

// After cuBLAS, which would round its sums before it added a bias. A block takes a row.
template <class T, class B>
__global__ void __launch_bounds__(kThreads)
    add_bias(const float* sums, const B* bias, Rows<T> out) {
  T* row = out.row(blockIdx.x);
  sums += blockIdx.x * out.columns.value;
  await_earlier_kernels();
#pragma unroll 4
  for (i64 i = threadIdx.x; i < out.columns.value; i += kThreads) {
    row[i] = convert<T>(sums[i] + convert<float>(bias[i]));
  }
}
