// Sums in float64 that add neighbours in pairs, then those sums in pairs, and so on. Any cut into
// powers of two keeps that order, so the bits depend on neither the grid nor the GPU, and NumPy can
// give them too.
#pragma once

#include "common/vector.cuh"

// term(first) + ... + term(first + N - 1), for a power of two N.
template <int N, class Term>
__device__ double sum_in_pairs(Term term, int first = 0) {
  if constexpr (N == 1) {
    return term(first);
  } else {
    return sum_in_pairs<N / 2>(term, first) + sum_in_pairs<N / 2>(term, first + N / 2);
  }
}

// The sum of the first kThreads * N terms, or of all `count`, given to every thread of the block.
// A NaN counts as zero. `terms` must lie on a vector boundary.
template <int kThreads, int N, class T>
__device__ double block_sum_in_pairs(const T* terms, i64 count) {
  const int first = threadIdx.x * N;
  struct alignas(kVectorBytes) Run {
    T terms[N];
  } run;
  if (first + N <= count) {
    run = *reinterpret_cast<const Run*>(terms + first);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) run.terms[i] = first + i < count ? terms[first + i] : 0;
  }
  double sum = sum_in_pairs<N>(
      [&](int i) { return isnan(run.terms[i]) ? 0 : convert<double>(run.terms[i]); });
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  __shared__ double of_warp[kThreads / kWarpSize];
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  return sum_in_pairs<kThreads / kWarpSize>([](int warp) { return of_warp[warp]; });
}
