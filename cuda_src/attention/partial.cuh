// Split-KV: attention over some of a row's keys, in a form that merges with that over the others.
#pragma once

#include "attention/problem.cuh"
#include "common/vector.cuh"

constexpr int kPartialColumns = 8;

// For 8 of a row's columns. Weights are relative to `row_max`, these keys' largest score.
struct alignas(kVectorBytes) Partial {
  float acc[kPartialColumns];
  float row_max, row_sum;

  // Merges in a fixed order, so that the bits do not depend on which was finished first. The parts
  // lie `stride` apart, so that neighbouring threads have neighbouring ones, in different banks.
  __device__ static Partial merge(const Partial* parts, int count, int stride, float scale) {
    Partial merged{{}, kNoScore, 0};
#pragma unroll 8
    for (int p = 0; p < count; ++p)
      merged.row_max = fmaxf(merged.row_max, parts[p * stride].row_max);
#pragma unroll 8
    for (int p = 0; p < count; ++p) {
      const Partial part = parts[p * stride];
      const float correction = exp2f((part.row_max - merged.row_max) * scale);
      merged.row_sum += part.row_sum * correction;
#pragma unroll
      for (int i = 0; i < kPartialColumns; ++i) merged.acc[i] += part.acc[i] * correction;
    }
    return merged;
  }

  // The normalised output, once this covers all the row's keys.
  __device__ float result(int i, bool sees_any, float blank) const {
    return sees_any ? acc[i] * (1 / row_sum) : blank;
  }
};
