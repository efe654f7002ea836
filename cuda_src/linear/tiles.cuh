// The order in which a QuantizedLinear keeps its weight for the tensor cores.
//
// A strip is 16 rows, a warp's share. It is a run of tiles of 64 columns, padded with zeros. A
// tile has its codes, and then the Fields of their terms: scales, zero points and minimums.
//
// Codes lie so that a lane finds its four A Fragments (ptx/mma.cuh) in one or two loads. Lane
// 4g + t has rows 2g and 2g + 1, which stand for a Fragment's rows g and g + 8, so that its outputs
// are neighbours. Below, (r, k) is the code of row 2g + r in column 16f + 2t + k.
//
// 4 bits: 16 bytes a lane, a word for each Fragment f. A table takes the two codes of a byte at
// once. For integers, a shift and a mask give one code in each half of a word.
//
//   nibble     0       1       2       3       4       5       6       7
//   table      (0, 1)  (0, 0)  (1, 1)  (1, 0)  (0, 9)  (0, 8)  (1, 9)  (1, 8)
//   integers   (0, 0)  (1, 0)  (0, 8)  (1, 8)  (0, 1)  (1, 1)  (0, 9)  (1, 9)
//
// 5 and 6 bits: the low four as for integers, and then a plane of the high bits, one or two words a
// lane. A code's high bits are in the same byte of a word as its nibble. With w high bits, they
// start 2f + r fields of w bits up, counting on from one word's byte into the next word's.
//
// 8 bits, signed: 16 bytes a lane for columns 0 to 31, then 16 a lane for the rest.
//
//   Fragment f   | (0, 0) (1, 0) (0, 1) (1, 1) | (0, 8) (1, 8) (0, 9) (1, 9) |
#pragma once

#include "common/numeric.cuh"

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;

// The bytes of a tile's codes. Those of 4 bits are also where a plane starts, or the second half
// of 8-bit codes.
template <int kBits>
constexpr int kCodeBytes = kStripRows * kTileColumns * kBits / 8;

// The first of the two rows that the calling lane has in a strip.
__device__ inline u32 first_row_in(u32 strip) {
  return strip * kStripRows + threadIdx.x % kWarpSize / 4 * 2;
}

// A gated product takes gate and up rows in turn, so that a lane has one of each. This is where row
// `row` of those lies in a matrix that has its `gate_rows` gate rows first.
template <class Index>
__device__ Index gate_first_row(Index row, Index gate_rows) {
  return (row >> 1) + (row & 1) * gate_rows;
}

constexpr u32 kExponentBits = 0x7f800000;

// The bits of a value that are in `mask`; or none, for an infinity or a NaN.
__device__ inline u32 finite_bits(float value, u32 mask) {
  const u32 bits = __float_as_uint(value);
  return (bits & kExponentBits) == kExponentBits ? 0 : bits & mask;
}

// The number that a row's values are stored relative to, so that float16 has their range.
struct RowFactor {
  static constexpr u32 kLeastNormal = 0x00800000;
  float value, inverse;

  // nvcc's host compiler would see an initializer list, and it lacks these intrinsics.
  __device__ explicit RowFactor(u32 largest_bits) {
    value = __uint_as_float(max(largest_bits, kLeastNormal));
    inverse = reciprocal(value);
  }

  // The factor itself is stored as `top`, a power of two.
  __device__ f16 relative(float absolute, float top) const {
    return convert<f16>(multiply(multiply(absolute, inverse), top));
  }
};

// Where tiles have one kind of term: an entry for each row and each set of 32, 64 or 128 columns.
// A set of 128 lies in a pair of tiles, and each of the two has the entries of eight rows.
//
//   32    | set 0: rows 0 to 15 | set 1: rows 0 to 15 |
//   64    | rows 0 to 15 |
//   128   | rows 0 to 7 |    and in the pair's second tile    | rows 8 to 15 |
struct Field {
  u32 offset, log2_columns;
  u32 mask;   // the bits of a term, or 0 if the tiles lack this field
  u32 usual;  // what a term is then
};

// Some bits of a byte in a tile.
struct BitPlace {
  u32 byte, shift;
};

// Finds an element's bits, for the code that is not compiled for one tile decoder.
struct Tiles {
  u32 bits, tile_bytes, per_strip;
  bool for_table;
  // An entry of the first two is a float16, and one of `zero` a byte. One of `sub_scale` has two
  // terms, for the halves of its set: two bytes, or two nibbles whose fifth and sixth bits are the
  // top bits of their zero points' bytes.
  Field scale, minimum, zero, sub_scale;

  __device__ i64 tile(i64 row, u32 column) const {
    return (row / kStripRows * per_strip + column / kTileColumns) * tile_bytes;
  }

  // Of a whole code, or of its low four bits if it has five or six.
  __device__ BitPlace low(u32 row, u32 column) const {
    const u32 first = lane(row, column) * 16, r = row % 2, odd = column % 2;
    const u32 eighth = column % kTileColumns / 8;
    if (bits == 8) return {eighth / 4 * kCodeBytes<4> + first + eighth % 4 * 4 + odd * 2 + r, 0};
    if (for_table) return {first + eighth * 2 + r, 4 - 4 * odd};
    return {first + eighth / 2 * 4 + odd * 2 + eighth % 2, 4 * r};
  }

  __device__ bool has_plane() const { return bits % 4; }

  __device__ BitPlace high(u32 row, u32 column) const {
    const u32 width = bits - 4, up = (column % kTileColumns / 16 * 2 + row % 2) * width;
    const u32 word = lane(row, column) * width + up / 8;
    return {kCodeBytes<4> + word * 4 + column % 2 * 2 + column / 8 % 2, up % 8};
  }

  // Where an entry of `size` bytes lies, from the start of its pair of tiles.
  __device__ u32 in_pair(Field field, u32 size, u32 row, u32 column) const {
    const u32 set = column % (2 * kTileColumns) >> field.log2_columns;
    const u32 entry = set * kStripRows + row % kStripRows;
    const u32 per_tile = kStripRows * kTileColumns >> field.log2_columns;
    return field.offset +
           (entry < per_tile ? entry * size : tile_bytes + (entry - per_tile) * size);
  }

  __device__ i64 entry(Field field, u32 size, i64 row, u32 column) const {
    return tile(row, column - column % (2 * kTileColumns)) + in_pair(field, size, row, column);
  }

 private:
  __device__ static u32 lane(u32 row, u32 column) {
    return row % kStripRows / 2 * 4 + column % 8 / 2;
  }
};
