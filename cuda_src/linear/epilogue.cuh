// The epilogue of every linear kernel, from float32 sums to `out`:
//
//   y     sums + bias + the adapter's term, rounded to T
//   z     y, or activation(y), or activation(gate) * up, rounded to T
//   out   z, or z + residual, rounded to T
//
// Those are the roundings of the separate ops. A thread finishes pairs of neighbouring rows of the
// weight. A gated product takes its gate and up rows in turn, so a pair then gives one column.
#pragma once

#include "common/activations.cuh"
#include "common/parameters.cuh"
#include "common/rows.cuh"
#include "linear/tiles.cuh"

// The second half of a LoRA adapter, which adds scale * shrunk @ b.T. `shrunk` is x @ a.T.
template <class T>
struct Adapter {
  const T* shrunk;
  const void* b;  // rows of T, `b_stride` elements apart
  i64 b_stride;
  u32 rank;  // 0 if there is none
  float scale;

  __device__ const T* of_token(i64 token) const { return shrunk + token * rank; }
  __device__ const T* of_row(i64 row) const { return static_cast<const T*>(b) + row * b_stride; }

  __device__ float term(i64 token, i64 row) const {
    float sum = 0;
#pragma unroll 4
    for (u32 i = 0; i < rank; ++i) {
      sum = fmaf(convert<float>(of_token(token)[i]), convert<float>(of_row(row)[i]), sum);
    }
    return sum * scale;
  }
};

// A thread's values for N tokens: [i][r] is that of its token i and of row r of its pair.
template <int N>
using RowPairs = float[N][2];

// The residual's elements for a RowPairs<N>.
template <class T, int N>
struct Addends {
  Vector<T, 2> pairs[N];
};

// Where a RowPairs<N> goes: to the pair that starts at `row`. Token i is Spacing::offset(i) after
// `token`, and exists if that offset is below `tokens`. With several, the rows of `out` must be one
// stride apart.
template <class Spacing>
struct Outputs {
  i64 row, token;
  int tokens;
};

struct Consecutive {
  __device__ static constexpr int offset(int i) { return i; }
};

// From cukern/ops/linear/epilogue.py. Rows count as the kernel takes them, within one matrix.
template <class T>
struct Epilogue {
  Parameters<T> bias;
  i64 rows;
  u32 activation_number;  // 0 for none: see with_activation()
  bool gated;             // whether rows 2i and 2i + 1 are a gate and an up row
  bool gate_first;        // whether the caller's arrays have all the gate rows first
  bool in_pairs;          // whether a pair gives two columns, aligned in `out` and `residual`
  bool is_plain;          // whether it is `in_pairs`, with no activation and no adapter
  Rows<T> out;
  Rows<const T> residual;  // may be null, or `out` itself. Its rows are one stride apart.
  Adapter<T> adapter;

  // If it `is_plain`: a copy that has those members as constants. The compiler then drops the code
  // that they rule out.
  __device__ Epilogue as_plain() const {
    Epilogue plain = *this;
    plain.in_pairs = true, plain.gated = plain.gate_first = false;
    plain.activation_number = plain.adapter.rank = 0;
    return plain;
  }

  // Where the caller's weight, bias and adapter have a row. Past the edge, that is the last one.
  template <class Index>
  __device__ Index stored_row(Index row) const {
    row = min(row, Index(rows) - 1);
    return gate_first ? gate_first_row(row, Index(rows) >> 1) : row;
  }

  // This is apart from finish(), so that a kernel can have the loads in flight early.
  template <int N, class Spacing>
  __device__ Addends<T, N> load_residual(Outputs<Spacing> at) const {
    Addends<T, N> addends = {};
    if (!residual.data) return addends;
    const T* const first = residual.data + at.token * residual.stride;
    if (in_pairs) {
      for_each_token<N>(first, residual.stride, at, [&](int i, bool exists, const T* from) {
        if (exists) addends.pairs[i] = load<T, 2>(from);
      });
    } else {
      for_each_token<N>(first, residual.stride, at, [&](int i, bool exists, const T* from) {
        const auto element = [&](int r) {
          return exists && (!r || has_second(at.row)) ? from[r] : T{};
        };
        addends.pairs[i] = Vector<T, 2>::of(element);
      });
    }
    return addends;
  }

  // All that follows y. Experts activate y unrounded.
  template <int N, class Spacing>
  __device__ void finish(RowPairs<N>& y, const Addends<T, N>& addends, Outputs<Spacing> at,
                         bool rounds_y = true) const {
    if (activation_number) {
      if (rounds_y) round(y);
      activate(y);
    }
    if (residual.data) {
      round(y);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        y[i][0] = add(y[i][0], addends.pairs[i][0]), y[i][1] = add(y[i][1], addends.pairs[i][1]);
      }
    }

    T* const first = out.row(at.token);
    if (sizeof(T) == 2 && in_pairs) {
      return for_each_token<N>(first, out.stride, at, [&](int i, bool exists, T* to) {
        store_if(exists, to, rounded(y[i]).words[0]);
      });
    }
#pragma unroll 1
    for (int r = 0;; ++r, swap_rows(y)) {
      for_each_token<N>(first + r, out.stride, at, [&](int i, bool exists, T* to) {
        const u32 word = rounded(y[i]).words[0];
        if constexpr (sizeof(T) == 2) store_if(exists, to, u16(word));
        if constexpr (sizeof(T) == 4) store_if(exists, to, word);
      });
      if (r || !has_second(at.row)) return;
    }
  }

 private:
  // Whether the pair that starts at `row` gives a second column.
  __device__ bool has_second(i64 row) const { return !gated && row + 1 < rows; }

  // Calls visit(i, exists, address) for each of the thread's tokens. `row` is the first one's.
  template <int N, class Element, class Spacing, class Visit>
  __device__ void for_each_token(Element* row, i64 stride, Outputs<Spacing> at, Visit visit) const {
    const int tokens = at.row < rows ? at.tokens : 0;
    Element* address = row + (at.row >> gated);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      visit(i, Spacing::offset(i) < tokens, address);
      address += (Spacing::offset(i + 1) - Spacing::offset(i)) * stride;
    }
  }

  // Two at a time, which is far quicker than one by one.
  __device__ static Vector<T, 2> rounded(const float (&pair)[2]) {
    return Vector<T, 2>::of([&](int r) { return pair[r]; });
  }

  template <int N>
  __device__ static void round(RowPairs<N>& y) {
#pragma unroll
    for (auto& pair : y) {
      const auto both = rounded(pair);
      pair[0] = both[0], pair[1] = both[1];
    }
  }

  template <int N>
  __device__ static void swap_rows(RowPairs<N>& y) {
#pragma unroll
    for (auto& pair : y) {
      const float first = pair[0];
      pair[0] = pair[1], pair[1] = first;
    }
  }

  // Without a gate, each row of a pair takes its turn as the gate of a 1. That halves the code.
  template <int N>
  __device__ void activate(RowPairs<N>& y) const {
#pragma unroll 1
    for (int r = 0; r < 2; ++r, swap_rows(y)) {
      with_activation(activation_number, [&](auto function) {
#pragma unroll
        for (auto& pair : y) pair[0] = function.gated(pair[0], gated ? pair[1] : 1);
      });
      if (gated) return;
    }
  }
};
