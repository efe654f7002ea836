// Constants, casts and float32 arithmetic whose bits do not depend on compiler options.
#pragma once

#include "ptx/arithmetic.cuh"

// NVRTC has no <cmath> to give these.
constexpr float kLog2E = 1.4426950408889634;
__device__ inline float infinity() { return __uint_as_float(0x7f800000); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fffffff); }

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
