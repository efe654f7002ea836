// Reading a QuantizedArray's parts, with the roundings of bitsandbytes.
#pragma once

#include "ptx.cuh"
#include "rows.cuh"

// Up to eight neighbouring codes, the first in the lowest byte, and the scale that they share.
struct Group {
  u64 bytes;
  float scale;
};

template <int kBytes>
__device__ u64 load_bytes(const void* address) {
  if constexpr (kBytes == 8) return *static_cast<const u64*>(address);
  if constexpr (kBytes == 4) return *static_cast<const u32*>(address);
  if constexpr (kBytes == 2) return *static_cast<const u16*>(address);
  if constexpr (kBytes <= 1) return *static_cast<const u8*>(address);
}

// nf4, fp4 and dynamic8: table[code] * scale, with one scale a block. If Scale is u8, the scales
// are nested: codes themselves, into a second table, in blocks of their own.
template <int kBits, class Scale>
struct Blockwise {
  const u8* codes;
  const Scale* scales;
  const float* table;
  const float* nested_scales;
  const float* nested_table;
  const float* nested_offset;
  u32 log2_block_size;
  u32 log2_nested_block_size;

  __device__ void prefetch(u64 first, u32 count) const {
    prefetch_to_l2(codes + first / (8 / kBits), count / (8 / kBits));
    prefetch_to_l2(scales + (first >> log2_block_size), count >> log2_block_size);
  }

  __device__ float scale(u64 index) const {
    const u64 block = index >> log2_block_size;
    if constexpr (kSame<Scale, float>) {
      return scales[block];
    } else {
      const float nested_scale = nested_scales[block >> log2_nested_block_size];
      return add(multiply(nested_table[scales[block]], nested_scale), *nested_offset);
    }
  }

  template <int N>
  __device__ Group fetch(u64 first) const {
    return {load_bytes<N * kBits / 8>(codes + first / (8 / kBits)), scale(first)};
  }

  // Moves the table close, and returns the function from a group and a place in it to the value.
  // A whole block of 256 threads must call this, and whole warps the function.
  __device__ auto decoder() const {
    if constexpr (kBits == 4) {
      // One entry a lane. A shuffle of width 16 ignores the rest of its index, so needs no mask.
      return [entry = table[threadIdx.x % 16]](Group group, int i) {
        const u32 code = u32(group.bytes) >> (i ^ 1) * 4;  // the even element is the high nibble
        return multiply(__shfl_sync(kWholeWarp, entry, code, 16), group.scale);
      };
    } else {
      __shared__ float entries[256];
      entries[threadIdx.x] = table[threadIdx.x];
      __syncthreads();
      return [](Group group, int i) {
        return multiply(entries[u8(group.bytes >> i * 8)], group.scale);
      };
    }
  }

  __device__ float value(i64 index) const {
    const auto [byte, scale] = fetch<1>(index);
    return multiply(table[kBits == 8 ? byte : index % 2 ? byte & 15 : byte >> 4], scale);
  }
};

// int8: (code * scale) * (1 / 127), with one scale a row.
struct Rowwise {
  const i8* codes;
  const float* scales;
  Divisor columns;

  __device__ void prefetch(i64 first, u32 count) const { prefetch_to_l2(codes + first, count); }

  __device__ float scale(i64 index) const { return scales[index / columns]; }

  template <int N>
  __device__ Group fetch(i64 first) const {
    return {load_bytes<N>(codes + first), scale(first)};
  }

  __device__ auto decoder() const {
    return [](Group group, int i) {
      return multiply(multiply(i8(group.bytes >> i * 8), group.scale), 1.0f / 127);
    };
  }

  __device__ float value(i64 index) const { return decoder()(fetch<1>(index), 0); }
};
