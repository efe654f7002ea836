// The order in which a QuantizedLinear keeps its weight for the tensor cores.
//
// A strip is 16 rows, a warp's share. It is a run of tiles of 64 columns, padded with zeros. A
// tile's codes lie so that a lane finds its four A Fragments (ptx/mma.cuh) in one or two 16-byte
// loads. Lane 4g + t has rows 2g and 2g + 1, which stand for a Fragment's rows g and g + 8, so that
// its outputs are neighbours. A row's scales are relative to a float32 factor of its own.
//
// 4 bits. A byte is two neighbouring columns, the even one in its high nibble. A scale set is 16
// float16, one a row. Set 0 has the scale of a tile's first column, and set 1 that of its last.
//
//   tile    | lane 0: 16 bytes | lane 1 | ... | lane 31 | scale set 0 | any scale set 1 |
//   lane    | Fragment 0 | Fragment 1 | Fragment 2 | Fragment 3 |
//   word f  | (2g, c) | (2g + 1, c) | (2g, c + 8) | (2g + 1, c + 8) |      c = 16f + 2t
//
// 8 bits, with the row's factor as the only scale.
//
//   tile    | columns 0 to 31: lane 0 ... lane 31 | columns 32 to 63: lane 0 ... lane 31 |
//   lane    | word 0 | word 1 | word 2 | word 3 |                          two words a Fragment
//   word w  | (2g, c) | (2g + 1, c) | (2g, c + 1) | (2g + 1, c + 1) |      c = 8w + 2t
#pragma once

#include "common/numeric.cuh"

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;

// The first of the two rows that the calling lane has in a strip.
__device__ inline u32 first_row_in(u32 strip) {
  return strip * kStripRows + threadIdx.x % kWarpSize / 4 * 2;
}

// The bits of a value's exponent, in place; or none, for an infinity or a NaN.
__device__ inline u32 finite_exponent(float value) {
  constexpr u32 kExponent = 0x7f800000;
  const u32 exponent = __float_as_uint(value) & kExponent;
  return exponent == kExponent ? 0 : exponent;
}

// The power of two that a row's values are stored relative to, so that float16 has their range.
struct RowFactor {
  // The largest is stored with this exponent, which leaves 28 below it before subnormals.
  static constexpr int kStoredExponent = 14;
  static constexpr u32 kLeastNormal = 0x00800000;
  float value, inverse;

  // nvcc's host compiler would see an initializer list, and it lacks these intrinsics.
  __device__ explicit RowFactor(u32 largest_exponent) {
    value = __uint_as_float(max(largest_exponent, kLeastNormal));
    inverse = reciprocal(value);
  }

  __device__ f16 relative(float absolute) const {
    return convert<f16>(multiply(multiply(absolute, inverse), 1 << kStoredExponent));
  }
};

template <int kBits>
constexpr int kCodeBytes = kStripRows * kTileColumns * kBits / 8;
constexpr int kScaleSetBytes = kStripRows * sizeof(f16);

// Finds an element's bytes, for the kernels that are not compiled for one tile decoder.
struct Tiles {
  u32 bits, scale_sets, tile_bytes, per_strip;

  __device__ i64 tile(i64 row, u32 column) const {
    return (row / kStripRows * per_strip + column / kTileColumns) * tile_bytes;
  }

  __device__ i64 code(i64 row, u32 column) const {
    const u32 lane = u32(row) % kStripRows / 2 * 4 + column % 8 / 2, odd_row = u32(row) % 2;
    const u32 eighth = column % kTileColumns / 8;
    const u32 within = bits == 4 ? eighth * 2 : eighth / 4 * 512 + eighth % 4 * 4 + column % 2 * 2;
    return tile(row, column) + lane * 16 + within + odd_row;
  }

  __device__ i64 scale(i64 row, u32 column) const {
    const u32 set = column % kTileColumns * scale_sets / kTileColumns;
    return tile(row, column) + kCodeBytes<4> + (set * kStripRows + row % kStripRows) * sizeof(f16);
  }
};
