// nf4, fp4 and dynamic8: table[code] * scale, with one scale a block and bitsandbytes' roundings.
#pragma once

#include "formats/format.cuh"

// If Scale is u8, the scales are nested: codes too, into a second table, in blocks of their own.
template <int kBits, class Scale>
struct Codebook {
  static constexpr int kTileBits = kBits == 4 ? 4 : 0;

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

  __device__ float block_scale(u64 block) const {
    if constexpr (kSame<Scale, float>) {
      return scales[block];
    } else {
      const float nested_scale = nested_scales[block >> log2_nested_block_size];
      return add(multiply(nested_table[scales[block]], nested_scale), *nested_offset);
    }
  }

  __device__ float scale(u64 index) const { return block_scale(index >> log2_block_size); }

  template <int N>
  __device__ Group fetch(u64 first) const {
    return {load_bytes<N * kBits / 8>(codes + first / (8 / kBits)), scale(first)};
  }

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
