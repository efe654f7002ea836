// Copies x into rows that the tiled kernels can take: whole, aligned vectors, padded with zeros.
// With an `order`, column k of the copy is column order[k] of x. The blocks along y share a token.
#include "common/rows.cuh"
#include "common/team.cuh"
#include "common/vector.cuh"
#include "linear/tiles.cuh"
#include "ptx/dependent_launch.cuh"

constexpr float kTokenTop = 1 << 14;  // which leaves 28 exponents below it before subnormals

// With `token_factors`, the copy holds the bits of float16, for Turing's tensor cores. Each token
// is then relative to its RowFactor, and bfloat16 values above 2^-31 of its largest stay exact.
// A token has a single block then.
template <class T>
__global__ void __launch_bounds__(team::kMaxThreads)
    pad_rows(Rows<const T> x, const u32* order, Rows<T> padded, float* token_factors) {
  constexpr int N = kPerVector<T>;
  const T* from = x.row(blockIdx.x);
  T* to = padded.row(blockIdx.x);
  const u32 columns = x.columns.value, per_block = blockDim.x * N, start = blockIdx.y * per_block;
  const u32 first = start + threadIdx.x * N, step = gridDim.y * per_block;
  const auto element = [&](u32 column) {
    return column < columns ? from[order ? order[column] : column] : T{};
  };
  if (order && threadIdx.x == 0 && start < columns) {
    prefetch_to_l2(order + start, min(per_block, columns - start));
  }
  await_earlier_kernels();

  if (kSame<T, float> || !token_factors) {
    for (u32 at = first; at < columns; at += step) {
      store(to + at, Vector<T>::of([&](int i) { return element(at + i); }));
    }
    return;
  }

  u32 largest = 0;
#pragma unroll 8
  for (u32 at = threadIdx.x; at < columns; at += blockDim.x) {
    largest = max(largest, finite_bits(convert<float>(from[at]), kExponentBits));
  }
  const RowFactor factor(team::Reducer()(largest, Larger()));
  if (threadIdx.x == 0) token_factors[blockIdx.x] = factor.value;
  for (u32 at = first; at < columns; at += step) {
    const auto relative = [&](int i) {
      return factor.relative(convert<float>(element(at + i)), kTokenTop);
    };
    store(reinterpret_cast<f16*>(to + at), Vector<f16>::of(relative));
  }
}
