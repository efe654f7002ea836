// Vector access to a row that starts and ends anywhere. Index is i32, or i64 for rows that need it:
// these loops are bound by their integer instructions, which 64-bit indices would double.
#pragma once

#include "team.cuh"
#include "vector.cuh"

// Reads a row N elements at a time, from the columns start, start + N and so on, whatever their
// alignment, by loading the aligned vectors that cover them.
template <class T, int N = kPerVector<T>>
class RowReader {
 public:
  __device__ RowReader(const T* row, int start) : row_(row), skew_(phase(row + start)) {}

  // May touch up to N - 1 more elements on either side, so these must lie in the row too.
  template <class Index>
  __device__ Vector<T, N> operator()(Index at) const {
    const T* const first = row_ - skew_ + at;
    const Vector<T, N> vector = load<T, N>(first);
    return skew_ ? shifted(vector, load(first + N)) : vector;
  }

  // For any `at` in the row. Nothing outside it is touched: past its end, it reads as zeros.
  template <class Index>
  __device__ Vector<T, N> clipped(Index at, Index width) const {
    if (at >= skew_ && at <= width - (skew_ ? 2 * N - skew_ : N)) return (*this)(at);
    const T* const first = row_ + at;
    const Index left = width - at;
    return Vector<T, N>::of([&](int i) { return i < left ? first[i] : T{}; });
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
  int skew_;
};

// Has a team fill a row: with aligned stores of vector(at), and near the ends with element(at).
// Those ends are long enough for `vector` to call a RowReader that starts at -phase(row).
template <class T, class Index, class MakeVector, class MakeElement>
__device__ void write_row(T* row, Index width, MakeVector vector, MakeElement element) {
  constexpr int N = kPerVector<T>;
  constexpr int kBoundaryBytes = 16;
  const int head = N - 1 + -reinterpret_cast<u64>(row + N - 1) % kBoundaryBytes / sizeof(T);
  const Index body = max(width - head - (N - 1), Index(0)) / N * N;
#pragma unroll 1
  for (Index at = head + team::rank() * N; at < head + body; at += team::size() * N) {
    store(row + at, vector(at));
  }
#pragma unroll 1
  for (int i = team::rank(); i < int(width - body); i += team::size()) {
    const Index at = i < head ? i : i + body;
    row[at] = element(at);
  }
}
