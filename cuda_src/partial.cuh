// Attention over some of a row's keys, in a form that merges with that over the others.
#pragma once

#include "attention.cuh"
#include "vector.cuh"

constexpr int kPartialColumns = 8;

// For 8 of a row's columns. Weights are relative to `top`, the largest of these keys' scores.
struct alignas(kVectorBytes) Partial {
  float sums[kPartialColumns];
  float top, total;

  // In their order, so that the bits do not depend on which was finished first. They lie `stride`
  // apart, so that neighbouring threads can have neighbouring Partials, in different banks.
  __device__ static Partial merge(const Partial* parts, int count, int stride, float scale) {
    Partial merged{{}, kNoScore, 0};
#pragma unroll 8
    for (int p = 0; p < count; ++p) merged.top = fmaxf(merged.top, parts[p * stride].top);
#pragma unroll 8
    for (int p = 0; p < count; ++p) {
      const Partial part = parts[p * stride];
      const float shrink = exp2f((part.top - merged.top) * scale);
      merged.total += part.total * shrink;
#pragma unroll
      for (int i = 0; i < kPartialColumns; ++i) merged.sums[i] += part.sums[i] * shrink;
    }
    return merged;
  }

  // Once it covers all the row's keys.
  __device__ float result(int i, bool sees_any, float blank) const {
    return sees_any ? sums[i] * (1 / total) : blank;
  }
};
