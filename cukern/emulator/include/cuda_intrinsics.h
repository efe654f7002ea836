// CUDA's common math and integer intrinsics. The approximate ones are as exact as the host's.
#pragma once

#include <cuda_bf16.h>
#include <fenv.h>
#include <math.h>
#include <string.h>

#include <limits>
#include <type_traits>

namespace emulator {

template <class To, class From>
To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

template <class Int>
Int saturate(float whole) {
  using Limits = std::numeric_limits<Int>;
  if (whole >= float(Limits::max())) return Limits::max();
  return whole > float(Limits::min()) ? Int(whole) : isnan(whole) ? 0 : Limits::min();
}

}  // namespace emulator

// A NaN loses to any number, even a signaling one.
template <class A, class B, class T = std::common_type_t<A, B>>
T min(A a, B b) {
  return a != a || T(b) < T(a) ? b : a;
}
template <class A, class B, class T = std::common_type_t<A, B>>
T max(A a, B b) {
  return a != a || T(b) > T(a) ? b : a;
}
inline float fminf(float a, float b) noexcept { return min(a, b); }
inline float fmaxf(float a, float b) noexcept { return max(a, b); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

// Macros, since the C library declares some of these names for itself.
#define __float_as_uint emulator::bit_cast<unsigned, float>
#define __float_as_int emulator::bit_cast<int, float>
#define __uint_as_float emulator::bit_cast<float, unsigned>
#define __int_as_float emulator::bit_cast<float, int>
#define __double_as_longlong emulator::bit_cast<long long, double>
#define __longlong_as_double emulator::bit_cast<double, long long>
#define __float2int_rn(x) emulator::saturate<int>(rintf(x))
#define __float2int_rz(x) emulator::saturate<int>(truncf(x))
#define __float2int_rd(x) emulator::saturate<int>(floorf(x))
#define __float2int_ru(x) emulator::saturate<int>(ceilf(x))
#define __float2uint_rn(x) emulator::saturate<unsigned>(rintf(x))
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __fsqrt_rn sqrtf
#define __fmaf_rn fmaf
#define rsqrt(x) (1 / sqrt(x))
#define rsqrtf(x) float(1 / sqrt(double(float(x))))

inline float __int2float_rn(int n) { return n; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float a) { return 1 / a; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __saturatef(float a) { return min(max(a, 0.0f), 1.0f); }
inline float normcdff(float a) { return erfc(-a * M_SQRT1_2) / 2; }
inline float __fmaf_rd(float a, float b, float c) {
  fesetround(FE_DOWNWARD);
  const volatile float kept = a, sum = fmaf(kept, b, c);  // so that it stays between the calls
  fesetround(FE_TONEAREST);
  return sum;
}

// The 16-bit functions that NVIDIA's headers do not have for the host.
template <class T>
T __hfma(T a, T b, T c) {
  return T(fma(double(float(a)), float(b), float(c)));
}
template <class T>
T __hfma2(T a, T b, T c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
#define CUKERN_MATH_16(name, function)   \
  template <class T>                     \
  T h##name(T a) {                       \
    return T(function(float(a)));        \
  }                                      \
  template <class T>                     \
  T h2##name(T a) {                      \
    return {h##name(a.x), h##name(a.y)}; \
  }
CUKERN_MATH_16(exp, expf)
CUKERN_MATH_16(exp2, exp2f)
CUKERN_MATH_16(log, logf)
CUKERN_MATH_16(log2, log2f)
CUKERN_MATH_16(sqrt, sqrtf)
CUKERN_MATH_16(rsqrt, rsqrtf)
CUKERN_MATH_16(rcp, __frcp_rn)
CUKERN_MATH_16(sin, sinf)
CUKERN_MATH_16(cos, cosf)
CUKERN_MATH_16(tanh, tanhf)

inline int __popc(unsigned n) { return __builtin_popcount(n); }
inline int __popcll(unsigned long long n) { return __builtin_popcountll(n); }
inline int __clz(int n) { return n ? __builtin_clz(n) : 32; }
inline int __clzll(long long n) { return n ? __builtin_clzll(n) : 64; }
inline int __ffs(int n) { return __builtin_ffs(n); }
inline int __ffsll(long long n) { return __builtin_ffsll(n); }
inline int __mulhi(int a, int b) { return 1LL * a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ULL * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __brev(unsigned n) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (n >> bit & 1) << (31 - bit);
  return reversed;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned bits) {
  return (1ULL * high << 32 | low) >> min(bits, 32u);
}
#define __funnelshift_r(low, high, bits) __funnelshift_rc(low, high, (bits) & 31)
#define __funnelshift_l(low, high, bits) __funnelshift_rc(low, high, 32 - ((bits) & 31))
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const auto byte = [=](int i) {
    return (1ULL * high << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255;
  };
  return byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24;
}
template <class Int,
          class Byte = std::conditional_t<std::is_signed_v<Int>, signed char, unsigned char>>
Int __dp4a(Int a, Int b, decltype(+a) sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += Byte(a >> bit) * Byte(b >> bit);
  return sum;
}
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a & 0xffff, b & 0xffff) | max(a >> 16, b >> 16) << 16;
}
