// Constants, casts and float32 arithmetic whose bits do not depend on compiler options.
#pragma once

#include "ptx/arithmetic.cuh"

// NVRTC has no <cmath> to give these.
constexpr float kLog2E = 1.4426950408889634;
constexpr float kLargestFloat = 0x1.fffffep127f, kSmallestNormal = 0x1p-126f;
__device__ inline float infinity() { return __uint_as_float(0x7f800000); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fffffff); }

// From -0 to -infinity, subnormals included, and no NaN.
__device__ inline bool is_negative(float value) {
  return __float_as_int(value) <= __float_as_int(-infinity());
}

// A cast that rounds to nearest even and keeps subnormals. Within one type it keeps every bit.
template <class To, class From>
__device__ To convert(From value) {
  if constexpr (kSame<To, From>) {
    return value;
  } else if constexpr (!kSame<To, float> && !kSame<From, float>) {
    return convert<To>(convert<float>(value));
  } else if constexpr (kSame<To, double> || kSame<From, double>) {
    return convert_keeping_subnormals(value);
  } else {
    return To(value);
  }
}

// The nearest value of T, as a float.
template <class T>
__device__ float rounded_to(float value) {
  return convert<float>(convert<T>(value));
}

// A compensated (Kahan) sum, whose error does not grow with its length. Terms are added to `low`,
// and after every few of them, carry() moves to `high` as much as that can hold.
struct CompensatedSum {
  float high = 0, low = 0;

  __device__ void carry() {
    const float sum = add(high, low);
    low = isfinite(sum) ? subtract(low, subtract(sum, high)) : 0, high = sum;
  }

  __device__ void operator+=(float term) { low = add(low, term), carry(); }
  __device__ void operator*=(float factor) { high *= factor, low *= factor; }
};
