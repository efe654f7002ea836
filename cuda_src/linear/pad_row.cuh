// A token of x as the tiled kernels can take it: whole, aligned vectors, padded with zeros.
#pragma once

#include "common/team.cuh"
#include "common/vector.cuh"
#include "linear/tiles.cuh"

constexpr float kTokenTop = 1 << 14;  // which leaves 28 exponents below it before subnormals

// With an `order`, column k of the copy is column order[k] of the token. The blocks along y share
// the work.
//
// With a `token_factor`, the copy holds the bits of float16, for Turing's tensor cores. The token
// is then relative to its RowFactor, and bfloat16 values above 2^-31 of its largest stay exact.
// There must be a single block along y then.
template <class T>
__device__ void pad_row(const T* from, u32 columns, const u32* order, T* to, float* token_factor) {
  constexpr int N = kPerVector<T>;
  const u32 first = (blockIdx.y * blockDim.x + threadIdx.x) * N, step = gridDim.y * blockDim.x * N;
  const auto element = [&](u32 column) {
    return column < columns ? from[order ? order[column] : column] : T{};
  };

  if (kSame<T, float> || !token_factor) {
    for (u32 at = first; at < columns; at += step) {
      store(to + at, Vector<T>::of([&](int i) { return element(at + i); }));
    }
    return;
  }

  u32 largest = 0;
#pragma unroll 8
  for (u32 at = threadIdx.x; at < columns; at += blockDim.x) {
    largest = max(largest, finite_bits(convert<float>(from[at]), kExponentBits));
  }
  const RowFactor factor(team::Reducer()(largest, Larger()));
  if (threadIdx.x == 0) *token_factor = factor.value;
  for (u32 at = first; at < columns; at += step) {
    const auto relative = [&](int i) {
      return factor.relative(convert<float>(element(at + i)), kTokenTop);
    };
    store(reinterpret_cast<f16*>(to + at), Vector<f16>::of(relative));
  }
}
