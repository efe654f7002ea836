// The scalar types, and float32 arithmetic whose bits do not depend on compiler options.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// NVRTC has no <cstdint>.
using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using f16 = __half;
using bf16 = __nv_bfloat16;

// Nor has it <type_traits>.
template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// Nor <cmath>'s constants.
constexpr float kLog2E = 1.4426950408889634;
__device__ inline float infinity() { return __uint_as_float(0x7f800000); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fffffff); }

// Fast math fuses a * b + c into one rounding, and flushes subnormals even in __fmul_rn. Written
// as PTX, these round once each and keep subnormals, exactly as NumPy does, at no cost in speed.
__device__ inline float multiply(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

__device__ inline float add(float a, float b) {
  float sum;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b));
  return sum;
}

__device__ inline float subtract(float a, float b) {
  float difference;
  asm("sub.rn.f32 %0, %1, %2;" : "=f"(difference) : "f"(a), "f"(b));
  return difference;
}

// a * b + c, rounded once.
__device__ inline float multiply_add(float a, float b, float c) {
  float sum;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(sum) : "f"(a), "f"(b), "f"(c));
  return sum;
}

// 1 / a, rounded as NumPy does. This one takes about ten instructions.
__device__ inline float reciprocal(float a) {
  float quotient;
  asm("rcp.rn.f32 %0, %1;" : "=f"(quotient) : "f"(a));
  return quotient;
}

// A cast that rounds to nearest even and keeps subnormals. Within one type it keeps every bit.
template <class To, class From>
__device__ To convert(From value) {
  if constexpr (kSame<To, From>) {
    return value;
  } else if constexpr (!kSame<To, float> && !kSame<From, float>) {
    return convert<To>(convert<float>(value));
  } else if constexpr (kSame<To, double>) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
  } else if constexpr (kSame<From, double>) {
    float narrow;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
    return narrow;
  } else {
    return To(value);
  }
}
