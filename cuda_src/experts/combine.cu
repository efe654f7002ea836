// out = the sum over a token's choices of weight * result, in float32 and in the choices' order. A
// residual is added to that once it is rounded.
#include "common/vector.cuh"
#include "linear/grouping.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 128;

// A thread takes a vector of one token. The rows of `results` start on vector boundaries, and have
// room for whole vectors.
template <class T, class W>
__global__ void __launch_bounds__(kThreads)
    combine_choices(Routing routing, Rows<const T> results, const W* weights,
                    Rows<const T> residual, Rows<T> out) {
  constexpr int N = kPerVector<T>, kInFlight = 8;
  const u32 k = routing.k.value, first_choice = blockIdx.x * k;
  const i64 column = (i64(blockIdx.y) * kThreads + threadIdx.x) * N;
  const i64 left = out.columns.value - column;
  T* const to = out.row(blockIdx.x) + column;
  await_earlier_kernels();
  if (left <= 0) return;

  const Vector<T> addends = residual.data
                                ? load_padded(residual.row(blockIdx.x), column, out.columns.value)
                                : Vector<T>{};
  float sums[N] = {};
  for (u32 first = 0; first < k; first += kInFlight) {
    const auto choice = [&](int i) { return first_choice + min(first + i, k - 1); };
    int rows[kInFlight];
    float factors[kInFlight];
    Vector<T> vectors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      rows[i] = routing.row_of(choice(i)), factors[i] = convert<float>(weights[choice(i)]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // An unsorted choice's row is its own number, so that load need not wait for the others.
      const i64 row = routing.rows ? max(rows[i], 0) : choice(i);
      vectors[i] = load(results.data + row * results.stride + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i >= k) break;
      const float factor = rows[i] < 0 ? not_a_number() : factors[i];
#pragma unroll
      for (int j = 0; j < N; ++j) sums[j] = multiply_add(factor, vectors[i][j], sums[j]);
    }
  }

  if (residual.data) {
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = add(rounded_to<T>(sums[j]), addends[j]);
  }
  if (left >= N && phase(to) == 0) return store(to, Vector<T>::of([&](int j) { return sums[j]; }));
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (j < left) to[j] = convert<T>(sums[j]);
  }
}
