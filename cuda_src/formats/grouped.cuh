// What the formats share whose scales are for groups of columns, which never cross rows.
#pragma once

#include "formats/tiling.cuh"

// A run-time choice: the branch is uniform, and a template parameter would treble the variants.
enum ScaleType : u32 { kFloatScales, kF16Scales, kBf16Scales, kE8M0Scales };

// `type` must not be E8M0.
__device__ inline float load_scale(const void* scales, u32 type, i64 index) {
  if (type == kFloatScales) return static_cast<const float*>(scales)[index];
  const u16 bits = static_cast<const u16*>(scales)[index];
  return type == kF16Scales ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
}

// An element's row and column.
struct Place {
  i64 row;
  int column;

  __device__ Place(i64 index, const Divisor& columns)
      : row(index / columns), column(u32(index) - u32(row) * u32(columns.value)) {}
};
