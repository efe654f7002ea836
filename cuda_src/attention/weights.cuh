// The arithmetic of the online softmax, for one row.
//
// A weight is 2^((score - row_max) * scale + kWeightShift). `row_max` follows the largest score so
// far, but may lag it a little, which spares most rescaling of the accumulators (lazy rescaling).
#pragma once

#include "attention/arrays.cuh"

// A row's maximum until it has seen a key. With -inf, masked scores would give inf - inf.
constexpr float kNoScore = -kLargestFloat;

// The log2 of the weight of a row's maximum. In float16 it is near the top of the range: if that
// weight were 1, those of scores 17 nats lower would underflow.
template <class T>
constexpr float kWeightShift = kSame<T, f16> ? 13 : 0;
constexpr float kMostLag = 2.9f;  // in the exponent. 2^(13 + 2.9) is still finite in float16

template <class T>
__device__ float weight_of(float score, float row_max, float scale) {
  return exp2f(fmaf(score - row_max, scale, kWeightShift<T>));
}

// Raises `row_max` if it lags `peak` too far. Gives the factor for the sums so far.
__device__ inline float update_max(float& row_max, float peak, float scale) {
  const float lag = (peak - row_max) * scale;
  if (!(lag > kMostLag)) return 1;
  row_max = peak;
  return exp2f(-lag);
}

// What a finished row's accumulators are multiplied by. It is 0 for a query that saw no key, and
// for padding: their results are zeros, whatever the accumulators hold.
template <class T>
__device__ float normalizer(const Problem& problem, const Arrays<T>& arrays, Query query,
                            float row_max, float row_sum) {
  if (row_sum == 0 || (isnan(row_sum) && is_padding(*arrays.query(query)))) return 0;
  if (problem.sinks.data) {
    problem.sinks.with_address<T>({}, query.head, [&](auto* sink) {
      row_sum += weight_of<T>(Bias::term(*sink), row_max * problem.logit_scale, kLog2E);
    });
  }
  return 1 / row_sum;
}

// The kCount lanes, kStep apart, among which a row is divided. Each gets a reduction's result.
template <int kStep, int kCount>
struct RowLanes {
  __device__ static float max(float value) {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }
  __device__ static float sum(float value) {
    return reduce(value, [](float a, float b) { return a + b; });
  }

  template <class Combine>
  __device__ static float reduce(float value, Combine combine) {
#pragma unroll
    for (int distance = kStep; distance < kStep * kCount; distance *= 2) {
      value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
    return value;
  }
};
