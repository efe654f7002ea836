// Sixteen bytes at a time: the widest access a thread has, and the one that fills the memory bus.
#pragma once

#include "common/numeric.cuh"
#include "ptx/memory.cuh"

constexpr int kVectorBytes = 16;

// How many T make one access.
template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// N floating-point elements or bytes, kept packed so that 16-bit types take half a register each.
// Index one only with constants (in unrolled loops), or it moves to local memory.
template <class T, int N = kPerVector<T>>
struct alignas(N < kPerVector<T> ? N * sizeof(T) : kVectorBytes) Vector {
  static constexpr int kWords = N * sizeof(T) / sizeof(u32);
  u32 words[kWords];

  __device__ float operator[](int i) const {
    if constexpr (kSame<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (kSame<T, bf16>) {  // a bfloat16 is the upper half of its float32
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
    }
  }

  // The vector of element(0) to element(N - 1). Floats are rounded to T two at a time.
  template <class Element>
  __device__ static Vector of(Element element) {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (kSame<T, float>) {
        vector.words[w] = __float_as_uint(convert<float>(element(w)));
      } else if constexpr (kSame<T, u8>) {
        vector.words[w] = 0;
#pragma unroll
        for (int b = 0; b < 4; ++b) vector.words[w] |= u32(element(4 * w + b)) << 8 * b;
      } else {
        const auto low = element(2 * w), high = element(2 * w + 1);
        vector.words[w] = pack(low, high);
      }
    }
    return vector;
  }

 private:
  template <class From>
  __device__ static u32 pack(From low, From high) {
    u32 word;
    if constexpr (kSame<From, T>) {
      const T pair[] = {low, high};
      memcpy(&word, pair, sizeof word);
    } else if constexpr (kSame<T, bf16>) {
      const auto pair = __floats2bfloat162_rn(convert<float>(low), convert<float>(high));
      memcpy(&word, &pair, sizeof word);
    } else {
      const auto pair = __floats2half2_rn(convert<float>(low), convert<float>(high));
      memcpy(&word, &pair, sizeof word);
    }
    return word;
  }
};

// How many elements `address` lies past a vector boundary.
template <class T>
__device__ int phase(const T* address) {
  return reinterpret_cast<u64>(address) % kVectorBytes / sizeof(T);
}

// `address` must lie on a vector boundary; or for less than a vector, on one of its own size.
template <class T, int N = kPerVector<T>>
__device__ Vector<T, N> load(const T* address) {
  return *reinterpret_cast<const Vector<T, N>*>(address);
}

// Stores a vector or half of one, on a boundary of its own size.
template <class T, int N>
__device__ void store(T* address, Vector<T, N> vector) {
  store_words(address, vector.words);
}
