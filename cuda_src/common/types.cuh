// The scalar types, and the sizes of a warp and of a cache line.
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

// Two bytes of memory, in a register of their own.
struct HalfWord {
  u32 bits;
};

// NVRTC has no <type_traits> either.
template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// CUDA's type for two f16 or two bf16, which its packed instructions take.
__device__ __half2 native_pair_of(f16);
__device__ __nv_bfloat162 native_pair_of(bf16);
template <class T>
using NativePair = decltype(native_pair_of(T()));

constexpr int kWarpSize = 32, kCacheLineBytes = 128;
constexpr u32 kWholeWarp = 0xffffffff;
