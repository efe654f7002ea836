// The tiled kernels' epilogue: out = accumulator * gain * factors[row] + bias[row].
#pragma once

#include "common/activations.cuh"
#include "common/pair.cuh"
#include "common/rows.cuh"
#include "ptx/mma.cuh"

// The factors and biases of a thread's two rows. Load them before the main loop, to have them at
// hand after it.
struct RowTerms {
  float factor[2], bias[2];
};

// `row` is the first of a thread's two in a strip: see first_row_in(). Each store takes a strip's
// Accumulator<kTokens>, of which a thread has two neighbouring tokens in every eight.
template <class T>
struct Epilogue {
  const float* factors;
  const float* bias;
  float gain;
  Rows<T> out;

  __device__ RowTerms load(u32 row, u32 rows) const {
    RowTerms terms;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const u32 inside = min(row + r, rows - 1);
      terms.factor[r] = factors[inside];
      terms.bias[r] = bias ? bias[inside] : 0.0f;
    }
    return terms;
  }

  // For any `out`, up to its edges.
  template <int kTokens>
  __device__ void store(const float* acc, RowTerms terms, u32 row, u32 first_token) const {
    const u32 rows = out.columns.value, token = first_token + own_token();
    const int left = row < rows ? u32(out.count) - token : 0;
    if ((phase(out.data) | out.stride | rows) % 2 == 0) {
      for_each_token<kTokens>(token, left, row, [&](int i, bool inside, T* to) {
        store_if(inside, to, pair(acc, terms, i));
      });
    } else {
      for_each_token<kTokens>(token, left, row, [&](int i, bool inside, T* to) {
        const u32 both = pair(acc, terms, i);
        store_if(inside, to, u16(both));
        store_if(inside && row + 1 < rows, to + 1, u16(both >> 16));
      });
    }
  }

  // For the first `tokens`, where `out` has both rows in one aligned word.
  template <int kTokens>
  __device__ void store_aligned(const float* acc, RowTerms terms, u32 row, u32 first_token,
                                u32 tokens) const {
    for_each_token<kTokens>(
        first_token + own_token(), tokens - own_token(), row,
        [&](int i, bool inside, T* to) { store_if(inside, to, pair(acc, terms, i)); });
  }

  // For the first `tokens`: the thread's two rows are a gate and an up row, and give one column.
  template <int kTokens>
  __device__ void store_gated(const float* acc, RowTerms terms, u32 activation, u32 row,
                              u32 first_token, u32 tokens) const {
    float gates[kTokens / 4], ups[kTokens / 4];
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      gates[i] = value(acc, terms, i, 0), ups[i] = value(acc, terms, i, 1);
    }
    with_activation(activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) gates[i] = function.gated(gates[i], ups[i]);
    });
    for_each_token<kTokens>(first_token + own_token(), tokens - own_token(), row / 2,
                            [&](int i, bool inside, T* to) {
                              store_if(inside, to, u16(Pair<T>::of(gates[i], 0).bits));
                            });
  }

 private:
  __device__ static u32 own_token() { return threadIdx.x % kQuad * 2; }

  // Of the thread's token i and row r.
  __device__ float value(const float* acc, RowTerms terms, int i, int r) const {
    return fmaf(acc[i / 2 * 4 + i % 2 + 2 * r] * gain, terms.factor[r], terms.bias[r]);
  }

  __device__ u32 pair(const float* acc, RowTerms terms, int i) const {
    return Pair<T>::of(value(acc, terms, i, 0), value(acc, terms, i, 1)).bits;
  }

  // Calls visit(i, inside, address) for each of the thread's tokens. `left` exist, from `token` on.
  template <int kTokens, class Visit>
  __device__ void for_each_token(u32 token, int left, u32 column, Visit visit) const {
    T* to = out.data + token * out.stride + column;
#pragma unroll
    for (int i = 0; i < kTokens / 4; to += (i++ % 2 ? 7 : 1) * out.stride) {
      visit(i, i / 2 * 8 + i % 2 < left, to);
    }
  }
};
