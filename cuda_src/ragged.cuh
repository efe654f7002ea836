// Vector access to a row that starts and ends anywhere. Index is i32, or i64 for rows that need it:
// these loops are bound by their instructions, and 64-bit compares slow them by a sixth.
#pragma once

#include "vector.cuh"

// Bit i says whether at + i lies in [0, width), for i below N. `at` must lie in (-N, width).
template <int N, class Index>
__device__ u32 inside(Index at, Index width) {
  const int before = at < 0 ? -int(at) : 0, until = min(width - at, Index(N));
  return (1u << until) - (1u << before);
}

// Reads a row N elements at a time, from the columns start, start + N and so on, whatever their
// alignment. Nothing outside the row is touched: it reads as zeros.
template <class T, class Index, int N = kPerVector<T>>
class RowReader {
 public:
  __device__ RowReader(const T* row, Index width, int start)
      : row_(row),
        width_(width),
        skew_(phase(row + start)),
        starts_(max(width - N - (skew_ ? kPerVector<T> : 0) + 1, Index(0))) {}

  __device__ Vector<T, N> operator()(Index at) const {
    const Index first = at - skew_;
    if (first < 0 || first >= starts_) {
      // The aligned vectors that cover it would stick out of the row.
      const u32 present = inside<N>(at, width_);
      return Vector<T, N>::of([&](int i) { return present >> i & 1 ? row_[at + i] : T{}; });
    }
    const Vector<T, N> vector = load<T, N>(row_ + first);
    return skew_ ? shifted(vector, load(row_ + first + N)) : vector;
  }

 private:
  // Registers have no run-time index, so shift by 8, by 4 and by the remaining bytes in turn.
  __device__ Vector<T, N> shifted(Vector<T, N> vector, Vector<T> next) const {
    constexpr int kWords = Vector<T, N>::kWords;
    const int bytes = skew_ * sizeof(T);
    u32 words[kWords + 4];
    memcpy(words, &vector, sizeof vector);
    memcpy(words + kWords, &next, sizeof next);
#pragma unroll
    for (int w = 0; w < kWords + 2; ++w) words[w] = bytes & 8 ? words[w + 2] : words[w];
#pragma unroll
    for (int w = 0; w < kWords + 1; ++w) words[w] = bytes & 4 ? words[w + 1] : words[w];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      vector.words[w] = __funnelshift_r(words[w], words[w + 1], bytes % 4 * 8);
    }
    return vector;
  }

  const T* row_;
  Index width_;
  int skew_;
  Index starts_;  // how many columns an aligned read can start from
};

// Stores the part of `vector` that falls inside [0, width). row + at must lie on a vector boundary.
template <class T, class Index>
__device__ void store_clipped(T* row, Index at, Index width, Vector<T> vector) {
  constexpr int N = kPerVector<T>;
  if (at >= 0 && at <= width - N) return store(row + at, vector);
  const u32 present = inside<N>(at, width);
  T elements[N];
  memcpy(elements, &vector, sizeof vector);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (present >> i & 1) row[at + i] = elements[i];
  }
}
