// The arrays of a decoder, with any strides. cukern/runtime/heads.py fills these structs.
#pragma once

#include "common/rows.cuh"
#include "ptx/memory.cuh"

// (batch, tokens, heads, width), in which only a head is contiguous.
template <class T>
struct Heads {
  T* data;
  i64 batch_stride, token_stride, head_stride;

  __device__ T* at(i64 batch, i64 token, i64 head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// The NaN that rotary gives a token at a negative position, and that attention knows it by. No
// arithmetic makes this payload. cukern/reference/rotary.py has the same bits.
template <class T>
__device__ T padding() {
  if constexpr (kSame<T, float>) {
    return __uint_as_float(0x7fd50000);
  } else if constexpr (kSame<T, bf16>) {
    return __ushort_as_bfloat16(0x7fd5);
  } else {
    return __ushort_as_half(0x7ea8);
  }
}

template <class T>
__device__ bool is_padding(T value) {
  const T mark = padding<T>();
  u32 bits[2] = {};
  memcpy(bits, &value, sizeof(T)), memcpy(bits + 1, &mark, sizeof(T));
  return bits[0] == bits[1];
}

// Lengths, positions or the like, as int32 or int64, on one axis or two. The host has not seen
// their values.
struct Indexes {
  const void* data;
  i64 outer_stride, inner_stride;  // in bytes
  bool wide;

  __device__ i64 operator()(i64 outer, i64 inner) const { return read<i32>(outer, inner); }

  // An int32 is sign-extended if `Narrow` is i32, and zero-extended if it is u32.
  template <class Narrow>
  __device__ i64 read(i64 outer, i64 inner) const {
    const u8* at = static_cast<const u8*>(data) + outer * outer_stride + inner * inner_stride;
    return wide ? *reinterpret_cast<const i64*>(at) : *reinterpret_cast<const Narrow*>(at);
  }

  // The low word, before await_earlier_kernels(). It may be stale, so it can only steer a prefetch.
  __device__ int peek(i64 inner) const {
    return load_relaxed(static_cast<const u8*>(data) + inner * inner_stride);
  }

  // The whole index, by loads that bypass L1.
  __device__ i64 read_relaxed(i64 inner) const {
    const u8* at = static_cast<const u8*>(data) + inner * inner_stride;
    return wide ? i64(u64(load_relaxed(at + 4)) << 32 | u32(load_relaxed(at))) : load_relaxed(at);
  }
};

// Where a sequence's slots lie in a cache. A paged one is (pages, page_size, heads, width). Without
// a table, each sequence is one page, which has its number.
struct Pages {
  Indexes table;
  SmallDivisor size;
  int count;

  // A negative page comes out too large. With no sign to extend, nothing waits for the load here.
  __device__ u64 page(i64 batch, int slot) const {
    return table.data ? table.read<u32>(batch, slot / size) : batch;
  }

  __device__ bool has(u64 page) const { return !table.data || page < u64(count); }

  template <class T>
  __device__ T* at(Heads<T> cache, u64 page, int slot, int head) const {
    return cache.at(page, table.data ? slot % size : slot, head);
  }
};
