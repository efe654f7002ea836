// A weight into tiles, and its codes back out of them. A warp takes a row, padding included.
#include "common/team.cuh"
#include "formats/all.cuh"
#include "linear/tiles.cuh"

constexpr int kThreads = 256;

__device__ inline i64 own_row() { return (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize; }

__global__ void __launch_bounds__(kThreads)
    tile_codes(const void* codes, void* tiled, Tiles tiles, i64 rows, u32 columns) {
  const i64 row = own_row();
  const u32 per_byte = 8 / tiles.bits, padded = tiles.per_strip * kTileColumns;
  for (u32 at = threadIdx.x % kWarpSize * per_byte; at < padded; at += kWarpSize * per_byte) {
    const bool inside = row < rows && at < columns;
    static_cast<u8*>(tiled)[tiles.code(row, at)] =
        inside ? static_cast<const u8*>(codes)[(row * columns + at) >> (per_byte - 1)] : 0;
  }
}

__global__ void __launch_bounds__(kThreads)
    untile_codes(const void* tiled, void* codes, Tiles tiles, i64 rows, u32 columns) {
  const i64 row = own_row();
  const u32 per_byte = 8 / tiles.bits;
  if (row >= rows) return;
#pragma unroll 4
  for (u32 at = threadIdx.x % kWarpSize * per_byte; at < columns; at += kWarpSize * per_byte) {
    static_cast<u8*>(codes)[(row * columns + at) >> (per_byte - 1)] =
        static_cast<const u8*>(tiled)[tiles.code(row, at)];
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
    return row < rows && at < columns ? weight.scale(row * columns + at) : 0.0f;
  };

  constexpr u32 kExponent = 0x7f800000, kLeastNormal = 0x00800000;
  u32 largest = kLeastNormal;
  for (u32 at = first; at < padded; at += step) {
    const u32 exponent = __float_as_uint(scale(at)) & kExponent;
    if (exponent != kExponent) largest = max(largest, exponent);
  }
  largest = warp_reduce(largest, kWarpSize, [](u32 a, u32 b) { return max(a, b); });

  const float factor = __uint_as_float(largest), inverse = reciprocal(factor);
  if (first == 0 && row < rows) factors[row] = factor;
  for (u32 at = first; at < padded; at += step) {
    const float relative = multiply(multiply(scale(at), inverse), 1 << kScaleExponent);
    *reinterpret_cast<f16*>(tiled + tiles.scale(row, at)) = convert<f16>(relative);
  }
}
