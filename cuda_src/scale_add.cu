// out = x * scale + residual. The product and the sum are rounded one by one, as NumPy's are.
#include "common/rows.cuh"
#include "common/vector.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;

// A block takes a tile of `out`. `scale` has a row for every row of x: mostly the same one, by a
// stride of 0. If `vectored`, every array's rows are whole, aligned vectors.
template <class T, class W>
__global__ void __launch_bounds__(kThreads)
    scale_add(Rows<const T> x, Rows<const W> scale, Rows<const T> residual, Rows<T> out,
              bool vectored) {
  constexpr int N = kPerVector<T>;
  const i64 tile = i64(blockIdx.x) * kThreads * N, end = min(tile + kThreads * N, out.size());
  await_earlier_kernels();

  if (vectored) {
    const i64 first = tile + threadIdx.x * N;
    if (first >= end) return;
    const auto values = load(x.element(first)), addends = load(residual.element(first));
    const auto factors = load<W, N>(scale.element(first));
    store(out.element(first),
          Vector<T>::of([&](int i) { return add(multiply(values[i], factors[i]), addends[i]); }));
    return;
  }

#pragma unroll 1
  for (i64 index = tile + threadIdx.x; index < end; index += kThreads) {
    const auto element = [&](const auto& rows) { return convert<float>(*rows.element(index)); };
    *out.element(index) = convert<T>(add(multiply(element(x), element(scale)), element(residual)));
  }
}
