// Copies a matrix into zero-padded, aligned rows for the tiled kernels or cuBLAS: see pad_row.cuh.
#include "common/rows.cuh"
#include "linear/pad_row.cuh"
#include "ptx/dependent_launch.cuh"

template <class T>
__global__ void __launch_bounds__(team::kMaxThreads)
    pad_rows(Rows<const T> x, const u32* order, Rows<T> padded, float* token_factors) {
  const T* from = x.row(blockIdx.x);
  T* to = padded.row(blockIdx.x);
  const u32 columns = x.columns.value, per_block = blockDim.x * kPerVector<T>;
  if (const u32 start = blockIdx.y * per_block; order && threadIdx.x == 0 && start < columns) {
    prefetch_to_l2(order + start, min(per_block, columns - start));
  }
  await_earlier_kernels();
  pad_row(from, columns, order, to, token_factors ? token_factors + blockIdx.x : nullptr);
}
