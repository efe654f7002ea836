// Split-KV: attention over some of a row's keys, in a form that merges with that over the others.
#pragma once

#include "attention/weights.cuh"
#include "common/vector.cuh"

constexpr int kPartialColumns = 8;

// One split of a query in scratch memory: its maximum and its sum, and then its accumulators.
struct PartialRow {
  float* data;

  template <class T>
  __device__ PartialRow(const Problem& problem, const Arrays<T>& arrays, Query query, int split)
      : data(arrays.partials.at(query.batch * problem.splits + split, query.token, query.head)) {}

  __device__ float2& max_and_sum() const { return *reinterpret_cast<float2*>(data); }
  __device__ float* acc() const { return data + kPartialColumns; }
};

// For 8 of a row's columns.
struct alignas(kVectorBytes) Partial {
  float acc[kPartialColumns];
  float row_max, row_sum;

  // The Partial of no keys, which leaves a merge unchanged.
  __device__ static Partial none() { return {{}, kNoScore, 0}; }

  // Merges part(0) to part(kCount - 1). The order is fixed, so that the bits do not depend on which
  // was finished first.
  template <int kCount, class Part>
  __device__ static Partial merge(float scale, Part part) {
    Partial merged = none();
#pragma unroll
    for (int p = 0; p < kCount; ++p) merged.row_max = fmaxf(merged.row_max, part(p).row_max);
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      const Partial each = part(p);
      const float correction = exp2f((each.row_max - merged.row_max) * scale);
      merged.row_sum += each.row_sum * correction;
#pragma unroll
      for (int i = 0; i < kPartialColumns; ++i) merged.acc[i] += each.acc[i] * correction;
    }
    return merged;
  }

  __device__ static Partial read(PartialRow row, int column) {
    const auto sums = load<float, kPartialColumns>(row.acc() + column);
    Partial partial{{}, row.max_and_sum().x, row.max_and_sum().y};
#pragma unroll
    for (int i = 0; i < kPartialColumns; ++i) partial.acc[i] = sums[i];
    return partial;
  }

  // The epilogue of these columns: they go to scratch memory if they are one split of several.
  template <bool kAligned, class T>
  __device__ void write(const Problem& problem, const Arrays<T>& arrays, Query query, int column,
                        int split) const {
    if (problem.splits == 1) return finish<kAligned>(problem, arrays, query, column);
    if (column >= problem.value_width) return;
    const PartialRow row(problem, arrays, query, split);
    if (column == 0) row.max_and_sum() = {row_max, row_sum};
#pragma unroll
    for (int first = 0; first < kPartialColumns; first += 4) {
      store(row.acc() + column + first, Vector<float>::of([&](int i) { return acc[first + i]; }));
    }
  }

  // Normalises and stores columns that have seen all their keys.
  template <bool kAligned, class T>
  __device__ void finish(const Problem& problem, const Arrays<T>& arrays, Query query,
                         int column) const {
    const float factor = normalizer(problem, arrays, query, row_max, row_sum);
    const auto result = [&](int i) { return factor == 0 ? 0 : acc[i] * factor; };
    T* const to = arrays.result(query) + column;
    if constexpr (kAligned) {
      if (column < problem.value_width) store(to, Vector<T>::of(result));
    } else {
#pragma unroll
      for (int i = 0; i < kPartialColumns; ++i) {
        if (column + i < problem.value_width) to[i] = convert<T>(result(i));
      }
    }
  }
};
