// Two neighbouring values of a 16-bit type, as the arithmetic instructions take them.
#pragma once

#include "common/vector.cuh"

template <class T>
struct Pair {
  u32 bits;

  __device__ static Pair of(float low, float high) {
    return {Vector<T, 2>::of([&](int i) { return i ? high : low; }).words[0]};
  }

  // Rounded from the other type, if it is that.
  template <class From>
  __device__ static Pair of(Pair<From> pair) {
    return kSame<From, T> ? Pair{pair.bits} : of(pair[0], pair[1]);
  }

  __device__ float operator[](int half) const { return Vector<T, 2>{bits}[half]; }

  // Broadcasts one half to both. The instruction that uses the result does this at no cost.
  __device__ Pair spread(int half) const {
    return from(half ? Native{native().y, native().y} : Native{native().x, native().x});
  }

  __device__ Pair operator*(Pair other) const { return from(__hmul2(native(), other.native())); }
  __device__ Pair operator-(Pair other) const { return from(__hsub2(native(), other.native())); }

  // Rounded once.
  __device__ Pair multiply_add(Pair factor, Pair addend) const {
    return from(__hfma2(native(), factor.native(), addend.native()));
  }

 private:
  using Native = NativePair<T>;

  __device__ Native native() const { return reinterpret_cast<const Native&>(bits); }
  __device__ static Pair from(Native pair) { return {reinterpret_cast<const u32&>(pair)}; }
};
