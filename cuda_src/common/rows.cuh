// How a kernel finds its way in a strided array. cukern/runtime/layout.py fills these structs.
#pragma once

#include "common/types.cuh"

// Divides any n in [0, 2^63) by a multiplication: a 64-bit `/` costs about a hundred instructions.
struct Divisor {
  i64 value;
  u64 magic;  // ceil(2^(63 + shift) / value)
  u32 shift;  // ceil(log2(value))

  __device__ friend i64 operator/(i64 n, const Divisor& d) {
    return __umul64hi(2 * u64(n), d.magic) >> d.shift;
  }
  __device__ friend i64 operator%(i64 n, const Divisor& d) { return n - n / d * d.value; }
};

// The same for n and the divisor below 2^31, in a quarter of the instructions.
struct SmallDivisor {
  int value;
  u32 magic, shift;

  __device__ friend int operator/(int n, const SmallDivisor& d) {
    return __umulhi(2 * u32(n), d.magic) >> d.shift;
  }
  __device__ friend int operator%(int n, const SmallDivisor& d) { return n - n / d * d.value; }
};

// An array as `count` contiguous rows, `stride` elements apart, with a further `jump` after every
// `group` of them. The second level is what the heads of a slice of a fused QKV projection need.
template <class T>
struct Rows {
  T* data;
  i64 count;
  i64 stride;
  i64 jump;
  Divisor columns;
  Divisor group;

  __device__ T* row(i64 index) const {
    T* start = data + index * stride;
    return jump ? start + index / group * jump : start;
  }

  __device__ i64 size() const { return count * columns.value; }
  __device__ bool dense() const { return stride == columns.value && !jump; }

  // The element at `index` in row-major order.
  __device__ T* element(i64 index) const {
    if (dense()) return data + index;
    return row(index / columns) + index % columns;
  }
};
