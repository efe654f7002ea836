// The first half of a LoRA adapter, shrunk = x @ a.T, for few tokens.
//
// A linear kernel would give all of `a` to one block or two, and the layer waits for the result. So
// here each element of it has a block to itself.
#include "common/rms.cuh"
#include "common/rows.cuh"
#include "common/team.cuh"
#include "ptx/dependent_launch.cuh"

// If the `norm` is enabled, it applies to x first.
template <class T>
__global__ void __launch_bounds__(team::kMaxThreads)
    shrink(Rows<const T> x, const __grid_constant__ RmsNorm<T> norm, Rows<const T> a, T* shrunk) {
  const u32 rank = a.count, columns = x.columns.value;
  const T *const token = x.row(blockIdx.x / rank), *const row = a.row(blockIdx.x % rank);
  team::prefetch(row, columns);
  norm.weight.prefetch(columns, threadIdx.x, blockDim.x);
  await_earlier_kernels();

  team::Reducer reduce;
  float sum = 0;
  const auto add_products = [&](auto transform) {
#pragma unroll 2
    for (u32 at = threadIdx.x * kPerVector<T>; at < columns; at += blockDim.x * kPerVector<T>) {
      const Vector<T> weights = load_padded(row, at, columns);
      const Vector<T> values = transform(load_padded(token, at, columns), at);
#pragma unroll
      for (int i = 0; i < kPerVector<T>; ++i) sum = fmaf(values[i], weights[i], sum);
    }
  };
  if (norm.enabled) {
    const float squares = share_of_squares(token, columns, threadIdx.x, blockDim.x);
    add_products(RowNormalizer<T>(norm, token, columns, reduce(squares, Plus())));
  } else {
    add_products([](Vector<T> vector, u32) { return vector; });
  }
  sum = reduce(sum, Plus());
  if (threadIdx.x == 0) shrunk[blockIdx.x] = convert<T>(sum);
}
