// A weight into tiles, and its codes back out of them. A warp takes a row, padding included.
#include "common/team.cuh"
#include "formats/all.cuh"
#include "linear/tiles.cuh"

constexpr int kThreads = 256;

__device__ inline i64 own_row() { return (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize; }

// With 4 bits and an odd number of columns, every other row starts in the middle of a byte.
__device__ inline bool starts_mid_byte(Tiles tiles, i64 row, u32 columns) {
  return tiles.bits == 4 && row & columns & 1;
}

// The byte that two others make when both move up by a nibble.
__device__ inline u8 between(u8 first, u8 second) { return first << 4 | second >> 4; }

// A last byte keeps the nibble that follows the row, which untile_codes puts back. x is zero there.
__global__ void __launch_bounds__(kThreads)
    tile_codes(const void* codes, void* tiled, Tiles tiles, i64 rows, u32 columns) {
  const i64 row = own_row();
  const u32 per_byte = 8 / tiles.bits, padded = tiles.per_strip * kTileColumns;
  const auto byte = [&](u32 at) -> u8 {
    const bool inside = row < rows && at < columns;
    return inside ? static_cast<const u8*>(codes)[(row * columns + at) >> (per_byte - 1)] : 0;
  };
  for (u32 at = threadIdx.x % kWarpSize * per_byte; at < padded; at += kWarpSize * per_byte) {
    static_cast<u8*>(tiled)[tiles.code(row, at)] =
        starts_mid_byte(tiles, row, columns) ? between(byte(at), byte(at + 1)) : byte(at);
  }
}

// A row writes the bytes that start in it.
__global__ void __launch_bounds__(kThreads)
    untile_codes(const void* tiled, void* codes, Tiles tiles, i64 rows, u32 columns) {
  const i64 row = own_row();
  const u32 per_byte = 8 / tiles.bits, shift = starts_mid_byte(tiles, row, columns);
  const auto byte = [&](u32 at) { return static_cast<const u8*>(tiled)[tiles.code(row, at)]; };
  if (row >= rows) return;
#pragma unroll 4
  for (u32 at = threadIdx.x % kWarpSize * per_byte; at + shift < columns;
       at += kWarpSize * per_byte) {
    static_cast<u8*>(codes)[(row * columns + at + shift) >> (per_byte - 1)] =
        shift ? between(byte(at), byte(at + 2)) : byte(at);
  }
}

// A factor is a power of two, so a scale that came from 16-bit weights loses nothing.
template <class Weight>
__global__ void __launch_bounds__(kThreads)
    tile_scales(Weight weight, u8* tiled, float* factors, Tiles tiles, i64 rows, u32 columns) {
  const i64 row = own_row();
  const u32 width = kTileColumns / tiles.scale_sets, padded = tiles.per_strip * kTileColumns;
  const u32 first = threadIdx.x % kWarpSize * width, step = kWarpSize * width;
  const auto scale = [&](u32 at) {
    const u32 column = min(at % kTileColumns ? at + width - 1 : at, columns - 1);
    return row < rows ? weight.scale(row * columns + column) : 0.0f;
  };

  u32 largest = 0;
  for (u32 at = first; at < padded; at += step) largest = max(largest, finite_exponent(scale(at)));
  const RowFactor factor(warp_reduce(largest, kWarpSize, [](u32 a, u32 b) { return max(a, b); }));
  if (first == 0 && row < rows) factors[row] = factor.value;
  for (u32 at = first; at < padded; at += step) {
    *reinterpret_cast<f16*>(tiled + tiles.scale(row, at)) = factor.relative(scale(at));
  }
}
