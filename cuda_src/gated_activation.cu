// out = activation(x), or with a gate, activation(x) * up.
#include "common/activations.cuh"
#include "common/rows.cuh"
#include "common/vector.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;

// The first `vectored` elements are whole, aligned vectors in every array; the rest go one by one.
template <class T, class Function, bool kGated>
__global__ void __launch_bounds__(kThreads)
    activate(Rows<const T> x, Rows<const T> up, Rows<T> out, i64 vectored) {
  constexpr int N = kPerVector<T>;
  const auto result = [](float value, float multiplier) {
    if constexpr (kGated) {
      return Function::gated(value, multiplier);
    } else {
      return Function::apply(value);
    }
  };
  const i64 tile = i64(blockIdx.x) * kThreads * N, first = tile + threadIdx.x * N;
  const T *const x_at = x.element(first), *const up_at = kGated ? up.element(first) : nullptr;
  T* const out_at = out.element(first);
  await_earlier_kernels();

  if (first < vectored) {
    const auto values = load(x_at), multipliers = kGated ? load(up_at) : Vector<T>{};
    store(out_at, Vector<T>::of([&](int i) { return result(values[i], multipliers[i]); }));
  }

  const i64 end = min(tile + kThreads * N, out.size());
#pragma unroll 1
  for (i64 index = max(tile, vectored) + threadIdx.x; index < end; index += kThreads) {
    const float multiplier = kGated ? convert<float>(*up.element(index)) : 0;
    *out.element(index) = convert<T>(result(convert<float>(*x.element(index)), multiplier));
  }
}
