// int8: (code * scale) * (1 / 127), with one scale a row and bitsandbytes' roundings.
#pragma once

#include "formats/tiling.cuh"

struct Int8 {
  static constexpr int kTileBits = 8;

  const i8* codes;
  const float* scales;
  Divisor columns;

  __device__ void prefetch(i64 first, u32 count) const { prefetch_to_l2(codes + first, count); }

  __device__ float block_scale(i64 row) const { return scales[row]; }
  __device__ float scale(i64 index) const { return block_scale(index / columns); }

  template <int N>
  __device__ Group fetch(i64 first) const {
    return {load_bytes<N>(codes + first), scale(first)};
  }

  __device__ auto decoder() const {
    return [](Group group, int i) {
      return multiply(multiply(i8(group.bytes >> i * 8), group.scale), 1.0f / 127);
    };
  }

  __device__ float value(i64 index) const { return decoder()(fetch<1>(index), 0); }

  __device__ u32 code(Element at) const { return at.inside() ? u8(codes[at.index()]) : 0; }
  __device__ Terms terms(Element at) const { return {scales[at.row]}; }

  template <class Row>
  __device__ void restore(const Row& row) const {
    u8* to = reinterpret_cast<u8*>(writable(codes)) + row.index * row.columns;
    write_codes<8>(to, row.columns, [&](u32 column) { return row.codes(column); });
  }
};
