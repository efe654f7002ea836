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

  // The same for an index that is not a constant.
  __device__ float at(int i) const {
    constexpr int kPerWord = N / kWords;
    u32 word = words[0];
#pragma unroll
    for (int w = 1; w < kWords; ++w) word = i >= w * kPerWord ? words[w] : word;
    return Vector<T, kPerWord>{i % kPerWord ? word >> 16 : word}[0];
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

  __device__ static Vector filled(float value) {
    return of([=](int) { return value; });
  }

  // With the elements of `fill` from number `count` on. A count below 0 acts as 0.
  __device__ Vector padded(int count, Vector fill) const {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const int excess_bits = max(32 * (w + 1) - count * 8 * int(sizeof(T)), 0);
      vector.words[w] = select_bits(__funnelshift_rc(~0u, 0, excess_bits), words[w], fill.words[w]);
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

template <class T>
__device__ Vector<float, kPerVector<T>> widened(Vector<T> x) {
  return Vector<float, kPerVector<T>>::of([&](int i) { return x[i]; });
}

// The largest element that is not NaN, if any is not. 16-bit types are compared in pairs.
template <class T>
__device__ float largest_number(const Vector<T>& x) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    NativePair<T> pairs[4];
    memcpy(pairs, &x, sizeof x);
    const auto top = __hmax2(__hmax2(pairs[0], pairs[1]), __hmax2(pairs[2], pairs[3]));
    return __hmax(top.x, top.y);
  } else
#endif
  {
    float top = x[0];
#pragma unroll
    for (int i = 1; i < kPerVector<T>; ++i) top = fmaxf(top, x[i]);
    return top;
  }
}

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

// N elements of a row from `first` on, with zeros past its end. The row may lie anywhere.
template <class T, int N = kPerVector<T>>
__device__ Vector<T, N> load_padded(const T* row, u32 first, u32 columns) {
  const T* const from = row + first;
  if (first + N <= columns && reinterpret_cast<u64>(from) % alignof(Vector<T, N>) == 0) {
    return load<T, N>(from);
  }
  // This is the rare case, so it is a short loop that shifts the elements in from the top.
  constexpr int kWords = Vector<T, N>::kWords;
  Vector<T, N> vector = {};
#pragma unroll 1
  for (u32 i = 0; i < N; ++i) {
    const T element = first + i < columns ? from[i] : T{};
    u32 top = 0;
    memcpy(&top, &element, sizeof element);
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const u32 above = w + 1 < kWords ? vector.words[(w + 1) % kWords] : top;
      vector.words[w] = __funnelshift_rc(vector.words[w], above, 8 * sizeof(T));
    }
  }
  return vector;
}

// Stores to global memory, on such a boundary as load() needs.
template <class T, int N>
__device__ void store(T* address, Vector<T, N> vector) {
  if constexpr (N <= kPerVector<T>) {
    store_words(address, vector.words);
  } else {
    Vector<T, N / 2> halves[2];
    memcpy(halves, &vector, sizeof vector);
    store(address, halves[0]), store(address + N / 2, halves[1]);
  }
}
