// The members by which linear/tiles.cu takes a weight apart, and puts it together again.
//
//   code(element)    its code, which is signed if it has 8 bits. Past the end of a row it is 0, or
//                    else spare bits that must come back.
//   terms(element)   its Terms
//   restore(row)     a whole warp writes a row of the parts that tiles replace: the codes, and any
//                    zero points. row.codes(column) gives eight codes, from a multiple of 8 on,
//                    a byte each. row.terms(column) gives the Terms that the tiles hold exactly.
//
// A code or a term that is too wide for its place, such as kMisfit, keeps a weight out of tiles.
#pragma once

#include "formats/format.cuh"

constexpr u32 kMisfit = 256;
constexpr u64 kEachByte = 0x0101010101010101;

struct Element {
  i64 row;
  u32 column, columns;

  __device__ i64 index() const { return row * columns + column; }
  __device__ bool inside() const { return column < columns; }
};

// What turns an element's code into its weight. cukern/quantized/formats/tiling.py has the formula.
struct Terms {
  float scale;
  float minimum = 0;
  u32 sub_scale = 0, zero = 0;
  u64 header = 0;  // the bytes of a block's start, where the tiles cannot give them back
};

// restore() is called on a weight whose parts are new arrays.
template <class T>
__device__ T* writable(const T* part) {
  return const_cast<T*>(part);
}

// Eight codes of 4 bits, from a byte each into a word, with the first in the low nibble.
__device__ inline u32 pack_nibbles(u64 codes) {
  codes |= codes >> 4;
  return __byte_perm(codes, codes >> 32, 0x6420);
}

// A warp writes `count` bytes, in pieces of kBytes. piece(column) gives the one for eight codes.
template <int kBytes, class Piece>
__device__ void write_codes(u8* to, u32 count, Piece piece) {
  const bool aligned = reinterpret_cast<u64>(to) % kBytes == 0;
  for (u32 at = threadIdx.x % kWarpSize * kBytes; at < count; at += kWarpSize * kBytes) {
    const u64 bytes = piece(at / kBytes * 8);
    if (aligned && at + kBytes <= count) {
      store_bytes<kBytes>(to + at, bytes);
    } else {
      for (u32 i = 0; i < min(count - at, kBytes); ++i) to[at + i] = bytes >> 8 * i;
    }
  }
}
