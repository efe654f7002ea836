// The host's twin of cuda_src/ptx/mma.cuh, which has the fragments' layouts.
#pragma once

#include "common/types.cuh"

using Fragment = u32[4];
template <int N>
using Accumulator = float[N / 2];
constexpr int kQuad = 4;
template <class T>
using Operand = std::conditional_t<__CUDA_ARCH__ >= 800, T, f16>;

// `value(word, i)` is the i-th of the kInWord values in a word. Each sum is rounded once.
template <int kInWord, class Value>
CUKERN_UNCHECKED void multiply_fragments(float* d, const Fragment& a, u32 b0, u32 b1, Value value) {
  const u32 words[] = {a[0], a[2], a[1], a[3], b0, b1};
  float own[3][2 * kInWord];  // a quarter of row g of A, of its row g + 8, and of column g of B
  for (int i = 0; i < 6 * kInWord; ++i) {
    own[i / kInWord / 2][i % (2 * kInWord)] = value(words[i / kInWord], i % kInWord);
  }
  const emulator::Lanes<decltype(own)> lanes(own);
  const int g = emulator::lane() / kQuad, t = emulator::lane() % kQuad;
  for (int i = 0; i < 4; ++i) {
    const auto *row = lanes.of + g * kQuad, *column = lanes.of + (2 * t + i % 2) * kQuad;
    double sum = d[i];
    for (int quarter = 0; quarter < kQuad; ++quarter) {
      for (int k = 0; k < 2 * kInWord; ++k) {
        sum += double(row[quarter][i / 2][k]) * column[quarter][2][k];
      }
    }
    d[i] = sum;
  }
}

template <class T>
void mma(float* d, const Fragment& a, u32 b0, u32 b1) {
  multiply_fragments<2>(d, a, b0, b1, [](u32 pair, int i) {
    const u16 bits = pair >> 16 * i;
    return kSame<T, f16> ? float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
  });
}

inline void mma_tf32(float* d, const Fragment& a, u32 b0, u32 b1) {
  multiply_fragments<1>(d, a, b0, b1,
                        [](u32 word, int) { return __uint_as_float(word >> 13 << 13); });
}

// Of an 8 x 8 matrix of 16-bit values, the calling lane's pair.
template <bool kTransposed>
CUKERN_UNCHECKED u32 pair_of(const void* matrix) {
  const auto* rows = static_cast<const u16(*)[8]>(matrix);
  const int g = emulator::lane() / kQuad, t = emulator::lane() % kQuad;
  if (kTransposed) return rows[2 * t][g] | u32(rows[2 * t + 1][g]) << 16;
  return rows[g][2 * t] | u32(rows[g][2 * t + 1]) << 16;
}

inline u32 transposed(u32 pair) { return pair_of<true>(emulator::Lanes<u32>(pair).of); }

template <bool kTransposed>
uint4 load_matrices(u32 row, int lanes = kWarpSize) {
  const auto* own = static_cast<const uint4*>(__cvta_shared_to_generic(row));
  const emulator::Lanes<uint4> rows(emulator::lane() < lanes ? *own : uint4{});
  const auto pair = [&](int matrix) { return pair_of<kTransposed>(rows.of + 8 * matrix); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint4 load_two_matrices(u32 row) { return load_matrices<false>(row, 16); }
