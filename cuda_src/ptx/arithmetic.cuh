// Arithmetic that fast math would change, or that CUDA C++ cannot ask for in one instruction.
#pragma once

#include "common/types.cuh"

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

// a / b, rounded as NumPy does, in about as many.
__device__ inline float divide(float a, float b) {
  float quotient;
  asm("div.rn.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// One instruction of the special function unit, from sm_75 on.
__device__ inline float approximate_tanh(float a) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(a));
  return a;
}

__device__ inline double convert_keeping_subnormals(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

__device__ inline float convert_keeping_subnormals(double value) {
  float narrow;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(value));
  return narrow;
}

// (bits & mask) ^ flips. With two constants, the compiler would spend two instructions on it.
__device__ inline u32 and_xor(u32 bits, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

// The bits of `ones` where `mask` has ones, and elsewhere those of `zeros`: one instruction too.
__device__ inline u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(ones) : "r"(mask), "r"(zeros));
  return ones;
}

// For each half of two pairs of float16: all ones if a >= b, or else zeros.
__device__ inline u32 at_least_mask(u32 a, u32 b) {
  u32 mask;
  asm("set.ge.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
  return mask;
}

// `low` and `high` as saturated bytes; above them, the low half of `before`.
__device__ inline u32 pack_saturated(int low, int high, u32 before) {
  u32 packed;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(packed) : "r"(high), "r"(low), "r"(before));
  return packed;
}

// From sm_80 on: the largest value in a whole warp. Shuffles would take five rounds.
__device__ inline u32 redux_max(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}
