// The arrays of a decoder, with any strides. cukern/runtime/heads.py fills these structs.
#pragma once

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

// Lengths or positions, as int32 or int64, on one axis or two. The host has not seen their values.
struct Indexes {
  const void* data;
  i64 outer_stride, inner_stride;  // in bytes
  bool wide;

  __device__ i64 operator()(i64 outer, i64 inner) const {
    const u8* at = static_cast<const u8*>(data) + outer * outer_stride + inner * inner_stride;
    return wide ? *reinterpret_cast<const i64*>(at) : *reinterpret_cast<const i32*>(at);
  }

  // The low word, before await_earlier_kernels(). It may be stale, so it can only steer a prefetch.
  __device__ int peek(i64 inner) const {
    return load_relaxed(static_cast<const u8*>(data) + inner * inner_stride);
  }
};
