// The epilogue as a kernel of its own, after cuBLAS.
#include "linear/epilogue.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 128, kTokens = 8;

// `sums` is dense, with a column for each row of the weight as it is stored. They include any
// adapter's term. A thread takes a pair of rows for kTokens tokens, and `row_blocks` cover the
// rows.
template <class T, class Sum>
__global__ void __launch_bounds__(kThreads)
    finish_sums(const Sum* sums, u32 row_blocks, const __grid_constant__ Epilogue<T> epilogue) {
  const i64 row = 2 * (i64(blockIdx.x % row_blocks) * kThreads + threadIdx.x);
  const i64 token = i64(blockIdx.x / row_blocks) * kTokens;
  const int tokens = min(epilogue.out.count - token, i64(kTokens));
  await_earlier_kernels();

  const Outputs<Consecutive> at{row, token, tokens};
  const auto addends = epilogue.template load_residual<kTokens>(at);
  RowPairs<kTokens> y;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const i64 stored = epilogue.stored_row(row + r);
    const Sum* const first = sums + token * epilogue.rows + stored;
    const float bias = epilogue.bias[stored];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      y[i][r] = add(convert<float>(first[min(i, tokens - 1) * epilogue.rows]), bias);
    }
  }
  epilogue.finish(y, addends, at);
}
