// nf4, fp4 and dynamic8: table[code] * scale, with one scale a block and bitsandbytes' roundings.
#pragma once

#include "formats/tiling.cuh"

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

  // Rows run on, so with an odd number of columns every other row starts in the middle of a byte.
  // A row keeps the nibble that shares its last byte, and writes the bytes that start in it.
  __device__ u32 code(Element at) const {
    const i64 index = at.index();
    if (at.column >= at.columns + (at.row + 1) * at.columns % 2) return 0;
    return index % 2 ? codes[index / 2] & 15 : codes[index / 2] >> 4;
  }

  __device__ Terms terms(Element at) const { return {scale(at.index())}; }

  template <class Row>
  __device__ void restore(const Row& row) const {
    const i64 first = row.index * row.columns, skipped = first % 2;
    write_codes<4>(writable(codes) + (first + 1) / 2, (row.columns + 1 - skipped) / 2, [&](u32 at) {
      const u64 eight = skipped ? row.codes(at) >> 8 | row.codes(at + 8) << 56 : row.codes(at);
      const u32 low_first = pack_nibbles(eight);
      return select_bits(0x0f0f0f0f, low_first >> 4, low_first << 4);
    });
  }
};
