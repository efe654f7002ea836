// The host's twin of cuda_src/ptx/arithmetic.cuh, which says what each function does.
#pragma once

#include "common/types.cuh"

inline float multiply(float a, float b) { return a * b; }
inline float add(float a, float b) { return a + b; }
inline float subtract(float a, float b) { return a - b; }
inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
inline float reciprocal(float a) { return 1 / a; }
inline float divide(float a, float b) { return a / b; }
inline float approximate_tanh(float a) { return tanhf(a); }
inline double convert_keeping_subnormals(float value) { return value; }
inline float convert_keeping_subnormals(double value) { return value; }
inline u32 and_xor(u32 bits, u32 mask, u32 flips) { return (bits & mask) ^ flips; }
inline u32 select_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }

inline u32 at_least_mask(u32 a, u32 b) {
  const auto half = [](u32 pair, int i) { return float(__ushort_as_half(pair >> 16 * i)); };
  return (half(a, 0) >= half(b, 0)) * 0xffffu | (half(a, 1) >= half(b, 1)) * 0xffff0000u;
}

inline u32 pack_saturated(int low, int high, u32 before) {
  return min(max(low, 0), 255) | min(max(high, 0), 255) << 8 | before << 16;
}

inline u32 redux_max(u32 value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}
