// Split-KV's second launch, for any of the kernels: a thread merges 8 columns of one query.
#include "attention/partial.cuh"

constexpr int kThreads = 128;

// `items` counts those runs of columns, over all queries.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    attention_merge(const __grid_constant__ Problem problem,
                    const __grid_constant__ Arrays<T> arrays, int items) {
  const int item = blockIdx.x * kThreads + threadIdx.x;
  const int per_row = (problem.value_width + kPartialColumns - 1) / kPartialColumns;
  const int heads = problem.kv_heads.value * problem.group.value, row = item / per_row;
  const Query query{row / heads / problem.tokens, row / heads % problem.tokens, row % heads};
  const int column = item % per_row * kPartialColumns;
  await_earlier_kernels();

  if (item >= items) return;
  Partial merged = Partial::none();
#pragma unroll 8
  for (int split = 0; split < problem.splits; ++split) {  // in one pass, so that the loads overlap
    const Partial next = Partial::read({problem, arrays, query, split}, column);
    merged = Partial::merge<2>(problem.scale, [&](int i) { return i ? next : merged; });
  }
  merged.finish<false>(problem, arrays, query, column);
}
