// Vector access to a row that starts and ends anywhere. Index is i32, or i64 for rows that need it:
// these loops are bound by their integer instructions, which 64-bit indices would double.
#pragma once

#include "common/team.cuh"
#include "common/vector.cuh"

// A sector is the unit in which L2 moves data. If a team's stores start on a sector's boundary, no
// two warps write parts of the same sector.
constexpr int kSectorBytes = 32;

// Reads a row N elements at a time, from the columns start, start + N and so on, whatever their
// alignment, by loading the aligned 8-byte units that cover them. Units of 16 bytes would save a
// load, but take more instructions to shift into place.
template <class T, int N = kPerVector<T>>
class RowReader {
 public:
  __device__ RowReader(const T* row, int start)
      : skew_(phase(row + start) % kPerUnit),
        aligned_(phase(row + start) == 0),
        units_(reinterpret_cast<const u8*>(row) - skew_ * sizeof(T)) {}

  // May touch up to N - 1 more elements on either side, so these must lie in the row too.
  template <class Index>
  __device__ Vector<T, N> operator()(Index at) const {
    return aligned_ ? load<T, N>(unit_of(at)) : shifted(at);
  }

  // operator() without its branch to one aligned load, for a row that is seldom aligned.
  template <class Index>
  __device__ Vector<T, N> shifted(Index at) const {
    constexpr int kWords = Vector<T, N>::kWords;
    const uint2* const units = reinterpret_cast<const uint2*>(unit_of(at));
    u32 words[kWords + 2];
#pragma unroll
    for (int w = 0; w <= kWords; w += 2) {
      const uint2 unit = w < kWords || skew_ ? units[w / 2] : uint2{};
      words[w] = unit.x;
      words[w + 1] = unit.y;
    }

    // Registers have no run-time index, so shift by a word, and then by the remaining bytes.
    const int bytes = skew_ * sizeof(T);
#pragma unroll
    for (int w = 0; w <= kWords; ++w) words[w] = bytes & 4 ? words[w + 1] : words[w];
    Vector<T, N> vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      vector.words[w] = __funnelshift_r(words[w], words[w + 1], bytes % 4 * 8);
    }
    return vector;
  }

  // For any `at` in the row. Nothing outside it is touched: past its end, it reads as `fill`.
  template <class Index>
  __device__ Vector<T, N> clipped(Index at, Index width, T fill = {}) const {
    if (at >= skew_ && at <= width - N - (skew_ ? kPerUnit - skew_ : 0)) return (*this)(at);
    const T* const first = unit_of(at) + skew_;
    const Index left = width - at;
    return Vector<T, N>::of([&](int i) { return i < left ? first[i] : fill; });
  }

 private:
  static constexpr int kPerUnit = sizeof(uint2) / sizeof(T);

  template <class Index>
  __device__ const T* unit_of(Index at) const {
    return reinterpret_cast<const T*>(units_) + at;
  }

  int skew_;
  bool aligned_;
  // The row's address less the skew. If this were a T*, the compiler would not keep it in
  // registers, but would recompute each load's address from the array's base pointer.
  const u8* units_;
};

// The column, 0 or less, at which the sector that holds a row's first element starts.
template <class T>
__device__ int sector_start(const T* row) {
  return -int(reinterpret_cast<u64>(row) % kSectorBytes / sizeof(T));
}

// Has a team fill a row: with aligned stores of vector(at), and near the ends with element(at).
// Those ends are long enough for `vector` to call a RowReader that starts at sector_start(row).
template <class T, class Index, class MakeVector, class MakeElement>
__device__ void write_row(T* row, Index width, MakeVector vector, MakeElement element) {
  constexpr int N = sizeof(vector(Index())) / sizeof(T);
  const int head = N - 1 + -reinterpret_cast<u64>(row + N - 1) % kSectorBytes / sizeof(T);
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
