// The order in which a QuantizedLinear keeps its weight for the tensor cores.
//
// A strip is 16 rows, a warp's share. It is a run of tiles of 64 columns, padded with zeros. A tile
// has its codes, placed so that each lane finds its four Fragments in one or two 16-byte loads, and
// then kScales sets of 16 float16 scales, one set for each 64 / kScales columns. A Fragment's rows
// g and g + 8 are the strip's rows 2g and 2g + 1, so that a thread's outputs are neighbours.
//
// A row's scales are relative to a float32 factor of its own. int8 has only the factor.
#pragma once

#include "numeric.cuh"

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;

// A row's largest scale is stored with this exponent, which leaves 28 below it before subnormals.
constexpr int kScaleExponent = 14;

template <int kScales>
constexpr int kCodeBytes = kStripRows * kTileColumns / (kScales ? 2 : 1);
template <int kScales>
constexpr int kTileBytes = kCodeBytes<kScales> + kScales * kStripRows * sizeof(f16);

// Where things are, for the kernels that are not compiled for one format.
struct Tiles {
  u32 scales;  // kScales
  u32 per_strip;

  __device__ int bits() const { return scales ? 4 : 8; }

  __device__ i64 tile(i64 row, u32 column) const {
    const int bytes = scales == 0 ? kTileBytes<0> : scales == 1 ? kTileBytes<1> : kTileBytes<2>;
    return (row / kStripRows * per_strip + column / kTileColumns) * bytes;
  }

  // The byte that has this element's code. Nibbles stay paired as they are in a checkpoint.
  __device__ i64 code(i64 row, u32 column) const {
    const u32 lane = u32(row) % kStripRows / 2 * 4 + column % 8 / 2, odd_row = u32(row) % 2;
    const u32 eighth = column % kTileColumns / 8;
    const u32 within = scales ? eighth * 2 : eighth / 4 * 512 + eighth % 4 * 4 + column % 2 * 2;
    return tile(row, column) + lane * 16 + within + odd_row;
  }

  __device__ i64 scale(i64 row, u32 column) const {
    const u32 set = column % kTileColumns * scales / kTileColumns;
    return tile(row, column) + kCodeBytes<1> + (set * kStripRows + row % kStripRows) * sizeof(f16);
  }
};
