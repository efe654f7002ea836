// A bias or a norm's weight, whose type the kernel learns when it runs. That halves its variants.
#pragma once

#include "common/vector.cuh"

// From cukern/runtime/layout.py. Null parameters read as zeros.
template <class T>
struct Parameters {
  using Floats = Vector<float, kPerVector<T>>;

  const void* data;
  bool in_float32;  // or else in T

  __device__ float operator[](i64 index) const {
    if (!data) return 0;
    return in_float32 ? as<float>()[index] : convert<float>(as<T>()[index]);
  }

  __device__ u32 bytes(u32 count) const {
    return data ? count * (in_float32 ? sizeof(float) : sizeof(T)) : 0;
  }

  // As many as a Vector<T> has, from `first` on, with zeros from `count` on.
  __device__ Floats run(u32 first, u32 count) const {
    if (!data) return {};
    if (in_float32) return load_padded<float, kPerVector<T>>(as<float>(), first, count);
    return widened(load_padded(as<T>(), first, count));
  }

  // The same where they are whole, aligned vectors, in a copy of the parameters.
  __device__ Floats run_in(const void* copy, u32 first) const {
    if (!data) return {};
    if (in_float32) return load<float, kPerVector<T>>(static_cast<const float*>(copy) + first);
    return widened(load(static_cast<const T*>(copy) + first));
  }

  // The threads divide the first `count` among them.
  __device__ void prefetch(u32 count, u32 thread, u32 threads) const {
#pragma unroll 1
    for (u32 at = thread * kCacheLineBytes; at < bytes(count); at += threads * kCacheLineBytes) {
      prefetch_line(as<u8>() + at);
    }
  }

 private:
  template <class U>
  __device__ const U* as() const {
    return static_cast<const U*>(data);
  }
};
