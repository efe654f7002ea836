// The tiled kernels' epilogue: out = accumulator * gain * factors[row] + bias[row].
#pragma once

#include "common/pair.cuh"
#include "common/rows.cuh"
#include "ptx/mma.cuh"

// The factors and biases of a thread's two rows. Load them before the main loop, to have them at
// hand after it.
struct RowTerms {
  float factor[2], bias[2];
};

// `row` is the first of a thread's two in a strip: see first_row_in().
template <class T>
struct Epilogue {
  const float* factors;
  const float* bias;
  float gain;
  Rows<T> out;

  __device__ RowTerms load(u32 row) const {
    RowTerms terms;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 inside = min(row + r, u32(out.columns.value) - 1);
      terms.factor[r] = factors[inside];
      terms.bias[r] = bias ? bias[inside] : 0.0f;
    }
    return terms;
  }

  // Stores a strip's Accumulator<kTokens>. A thread has two neighbouring tokens of every eight.
  template <int kTokens>
  __device__ void store(const float* acc, RowTerms terms, u32 row, u32 first_token) const {
    const u32 rows = out.columns.value, token = first_token + threadIdx.x % kQuad * 2;
    const int left = row < rows ? u32(out.count) - token : 0;
    const auto write = [&](auto store_pair) {
      T* to = out.data + token * out.stride + row;
#pragma unroll
      for (int i = 0; i < kTokens / 4; to += (i++ % 2 ? 7 : 1) * out.stride) {
        const auto value = [&](int r) {
          return fmaf(acc[i / 2 * 4 + i % 2 + 2 * r] * gain, terms.factor[r], terms.bias[r]);
        };
        store_pair(i / 2 * 8 + i % 2 < left, to, Pair<T>::of(value(0), value(1)).bits);
      }
    };
    if ((phase(out.data) | out.stride | rows) % 2 == 0) {
      write([](bool inside, T* to, u32 pair) { store_if(inside, to, pair); });
    } else {
      write([&](bool inside, T* to, u32 pair) {
        store_if(inside, to, u16(pair));
        store_if(inside && row + 1 < rows, to + 1, u16(pair >> 16));
      });
    }
  }
};
