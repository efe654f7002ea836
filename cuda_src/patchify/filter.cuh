// Resampling one axis in fixed point. Sums of integers have the same bits in any order.
#pragma once

#include "common/vector.cuh"

constexpr int kFractionBits = 22;
constexpr int kHalf = 1 << (kFractionBits - 1);

// New pixel i is the sum over `taps` old ones from first(i) on, all of which exist. Its part of the
// table has a row of firsts and then a row for each tap, so that neighbours' loads coalesce.
struct Filter {
  i64 offset;
  int source, size, taps;

  template <class Int>
  __device__ Int& first(Int* table, int i) const {
    return table[offset + i];
  }
  template <class Int>
  __device__ Int& weight(Int* table, int i, int tap) const {
    return table[offset + i64(tap + 1) * size + i];
  }
};

// Two sums, which started from kHalf, as saturated bytes; above them, the low half of `before`.
__device__ inline u32 to_bytes(int low, int high = 0, u32 before = 0) {
  return pack_saturated(low >> kFractionBits, high >> kFractionBits, before);
}

// Sixteen bytes of new line y. `old_line(n)` gives the same bytes of old line n.
template <class Read>
__device__ Vector<u8> blend_lines(const Filter& filter, const int* table, int y, Read old_line) {
  int sums[kVectorBytes];
#pragma unroll
  for (int& sum : sums) sum = kHalf;
  const int first = filter.first(table, y);
#pragma unroll 4
  for (int tap = 0; tap < filter.taps; ++tap) {
    const int weight = filter.weight(table, y, tap);
    const Vector<u8> bytes = old_line(first + tap);
#pragma unroll
    for (int b = 0; b < kVectorBytes; ++b) {
      sums[b] += weight * int(__byte_perm(bytes.words[b / 4], 0, 0x4440 + b % 4));
    }
  }
  Vector<u8> blend;
#pragma unroll
  for (int b = 0; b < kVectorBytes; b += 4) {
    blend.words[b / 4] = to_bytes(sums[b], sums[b + 1], to_bytes(sums[b + 2], sums[b + 3]));
  }
  return blend;
}
